"""Derives the shape of a model's KV cache from its Hugging Face config. An ambiguous config is an error."""

import collections
from collections.abc import Iterator, Sequence
from dataclasses import replace

from tileattn_bench import costs
from tileattn_bench.plan.families import FREE_HEAD_DIM, MULTI_HEAD
from tileattn_bench.plan.hf_config import HfConfig, hint
from tileattn_bench.plan.layers import ATTENDING, CHUNKED, COMPRESSED, SLIDING, SPARSE, Layer
from tileattn_bench.plan.model import Stack, whole_number

WINDOW_FIELDS = {SLIDING: "sliding_window", CHUNKED: "attention_chunk_size"}
INDEXED_STRIDE = 4  # DeepSeek V4 selects among the entries of this stride, and reads all those of the other.


def cache_stacks(layers: Sequence[Layer]) -> tuple[Stack, ...]:
    caching = (layer for layer in layers if layer.kind in ATTENDING and not layer.borrows_cache)
    shapes = collections.Counter(shape for layer in caching for shape in _caches(layer))
    return tuple(replace(shape, layers=count) for shape, count in shapes.items())


def _caches(layer: Layer) -> Iterator[Stack]:
    main, index, stride = attention_shape(layer), index_dim(layer), compression(layer)
    if stride:
        yield main
        main = replace(main, window=None, stride=stride, buffer_bytes=_buffer_bytes(stride, main.dim))
    yield replace(main, selected=_selected(layer))
    if index:
        yield Stack(dim=index, index=True, stride=stride or 1, buffer_bytes=_buffer_bytes(stride or 0, index))


def _buffer_bytes(stride: int, dim: int) -> int:
    """A compressor keeps a value and a gate, in FP32, for each token of its unfinished entry.

    Indexed entries overlap: each also draws on the tokens of the entry before, so a token is projected for two.
    """
    overlap = 2 if stride == INDEXED_STRIDE else 1
    return 2 * (overlap * stride) * (overlap * dim) * costs.FP32_BYTES


def attention_shape(layer: Layer) -> Stack:
    fields = layer.fields
    window = fields.need(WINDOW_FIELDS[layer.kind]) if layer.kind in WINDOW_FIELDS else None
    if rank := fields.count("kv_lora_rank"):
        if given := next((name for name in ("num_key_value_heads", "head_dim") if name in fields.maps[0]), None):
            raise ValueError(f"kv_lora_rank sets the size of a latent cache, so {given} cannot be given")
        rotary_dim = fields.need("qk_rope_head_dim", least=0)
        return Stack(dim=rank + rotary_dim, rotary_dim=rotary_dim, window=window)
    kv_heads, dim = _kv_heads(fields), _head_dim(fields)
    v_dim = (fields.count("v_head_dim") or dim) if compression(layer) is None else 0
    return Stack(kv_heads=kv_heads, dim=dim, v_dim=v_dim, window=window, chunked=layer.kind == CHUNKED)


def compression(layer: Layer) -> int | None:
    """Return the tokens per entry of a layer's compressed cache: 0 if it has none, and None if no layer has one."""
    fields = layer.fields
    if rates := fields.section("compress_rates"):
        kind = fields.entry("layer_types", layer.number)
        return HfConfig(rates).need(kind) if kind in COMPRESSED else 0
    if (ratio := fields.entry("compress_ratios", layer.number)) is not None:
        return whole_number("compress_ratios", ratio, 2**20, least=0)
    if (kind := fields.entry("layer_types", layer.number)) in COMPRESSED:
        raise ValueError(f"layer_types has {kind}, but compress_rates is missing")
    return None


def index_dim(layer: Layer) -> int | None:
    """Return the width of the index key, if this layer selects tokens itself and not as an earlier layer did."""
    fields, number = layer.fields, layer.number
    if not _is_sparse(layer):
        return None
    if (kind := fields.entry("indexer_types", number)) is None and fields.count("index_topk_freq") not in (None, 1):
        raise ValueError("index_topk_freq is set, but indexer_types, which says which layers index, is missing")
    return None if kind == "shared" else _sparse(fields).first("sparse_index_dim", "index_head_dim")


def _sparse(fields: HfConfig) -> HfConfig:
    return fields.new_child(fields.section("sparse_attention_config"))


def _is_sparse(layer: Layer) -> bool:
    fields, number = _sparse(layer.fields), layer.number
    if (stride := compression(layer)) is not None:
        return stride == INDEXED_STRIDE
    if layer.fields.section("sparse_attention_config"):
        sparse = fields.flag("use_sparse_attention", True) and fields.entry("sparse_attention_freq", number) != 0
        if sparse and fields.entry("sparse_disable_index_value", number) == 0:
            raise ValueError("sparse_disable_index_value has a 0, and the planner cannot size cached index values")
        return sparse
    if any(kind in SPARSE for kind in fields.listed("layer_types")):
        return fields.entry("layer_types", number) in SPARSE
    return bool(fields.count("index_head_dim"))


def _selected(layer: Layer) -> int | None:
    if not _is_sparse(layer):
        return None
    fields = _sparse(layer.fields)
    if blocks := fields.count("sparse_topk_blocks") or fields.count("index_topk_blocks"):
        return blocks * fields.first("index_block_size", "sparse_block_size")
    return fields.count("index_topk")


def _kv_heads(fields: HfConfig) -> int:
    name = "num_key_value_heads"
    if name not in fields.maps[0] and "multi_query" in fields and not fields.flag("new_decoder_architecture"):
        return 1 if fields.flag("multi_query") else fields.need("num_attention_heads")  # Falcon and StarCoder
    if fields.count(name) or fields.family not in ("", *MULTI_HEAD) or not fields.count("num_attention_heads"):
        return fields.need(name)
    if fields.get("attn_type", "multihead_attention") != "multihead_attention":
        raise ValueError(f"attn_type is {fields['attn_type']!r:.60} and {name} is missing{hint(name)}")
    return fields.need("num_attention_heads")


def _head_dim(fields: HfConfig) -> int:
    if fields.count("head_dim") or fields.family.startswith(FREE_HEAD_DIM):
        return fields.count("head_dim") or fields.first("attention_head_dim", "head_dim")
    if dim := fields.count("attention_head_dim") or fields.count("kv_channels"):
        return dim
    # The file's own heads, where it has them: --heads changes their number, not their size.
    hidden = fields.count("hidden_size")
    heads = fields.parents.count("num_attention_heads") or fields.count("num_attention_heads")
    if not hidden or not heads or hidden % heads:
        known = f"hidden_size ({hidden or 'missing'}) and num_attention_heads ({heads or 'missing'})"
        raise ValueError(f"head_dim is missing, and {known} do not imply it{hint('head_dim')}")
    return hidden // heads
