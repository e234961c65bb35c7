"""torch.compile, opcheck and autocast."""

from functools import partial

import pytest
import torch
import triton
from torch._dynamo.testing import CompileCounterWithBackend
from torch._inductor.utils import run_and_get_code
from torch.fx.experimental import _config as shape_config
from torch.utils._python_dispatch import TorchDispatchMode

import tileattn
from support import mods
from support.case import (
    BACKWARD,
    BF16,
    DECODE,
    DENSE,
    FP16,
    FP32,
    INT4,
    INT8,
    MIXED,
    SPARSE,
    STEP,
    VARLEN,
    VARLEN_BACKWARD,
    each,
)
from support.judge import assert_same_bits, build
from support.layouts import memory
from tileattn import flash_attn
from tileattn.api.dropout import keep_pattern
from tileattn.flash_attn.layers.rotary import apply_rotary_emb
from tileattn.mods import unpack
from tileattn.ops import operators

OPTIONS = {"window": (20, 0), "softcap": 4.0, "alibi": "head", "sinks": True}
CASES = {
    "dense": BACKWARD.but(**OPTIONS),
    "varlen": VARLEN_BACKWARD.but(padding=0),
    "masked": BACKWARD.but(mask="bqk", bias="hqk", dropout=0.2, score_mod=True, heads=2, kv_heads=1, dim=16),
    "tree": STEP.but(tree=True, mask_mod=True),
    "decode": DECODE.but(**OPTIONS),
    "ragged": MIXED.but(padding=0, kv_dtype=INT8),
    "step": STEP.but(kv_dtype=INT8, rotate=True, k_offset=1, rotary_dim=16, own_positions=True),
    "int4": STEP.but(kv_dtype=INT4),
    "latent": STEP.but(latent=True, dim=48, v_dim=32, kv_heads=1, kv_dtype=INT8, rotary_dim=16, rope_offset=32),
    "sparse": SPARSE.but(padding=0, sinks=True),
}


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()
    with shape_config.patch(use_duck_shape=False):  # small sizes are equal by chance
        yield


@each("case", CASES)
def test_one_graph_serves_other_lengths_with_the_eager_bits(device, case):
    counter = CompileCounterWithBackend("aot_eager")
    function = getattr(tileattn, build(case, device).function)
    compiled = torch.compile(function, fullgraph=True, dynamic=True, backend=counter)
    compilations = []
    for more in 6, 26:
        longer = case.but(lengths=tuple((q + more, k + 2 * more) for q, k in case.lengths))
        call, twin = build(longer, device), build(longer, device)
        assert_same_bits(call.kernel(compiled), twin.kernel())
        assert not case.paged or torch.equal(call.memory(), twin.memory())
        compilations.append(counter.frame_count)
    assert compilations[0] == compilations[1]


@pytest.mark.slow
def test_inductor_takes_tile_masks_an_expanded_bias_and_dropout(device):
    call = build(BACKWARD.but(bias="qk", heads=2, kv_heads=1, dim=16), device)
    outside = tileattn.TileMask(call.per_score("mask", "bk") > -1)

    def layers(q, bias):
        inside = tileattn.TileMask.from_mod(mods.stripes, *call.scores, mod_args=call.mod_args, device=device)
        q = tileattn.attention(q, call.k, call.v, mask=inside, bias=bias.expand(call.scores))
        return tileattn.attention(q, call.k, call.v, mask=outside, dropout=0.3)

    results = []
    for function in layers, torch.compile(layers, fullgraph=True, options={"fallback_random": True}):
        torch.manual_seed(1)
        leaves = call.q.requires_grad_(), call.options["bias"].requires_grad_()
        results.append([out := function(*leaves), *torch.autograd.grad(out, leaves, call.q)])
    torch.testing.assert_close(*results)


@triton.jit
def doubled(score, batch, head, query, key, args):
    return score * 2 * args[0]


@triton.jit
def halved(score, batch, head, query, key, args):
    return score / 2 * args[0]


@pytest.mark.compiled  # only there is a mod a JITFunction, which Dynamo treats as a kernel if it finds Triton
@pytest.mark.parametrize("finds_triton", [False, True])
def test_a_compiled_call_follows_its_mod_and_the_mods_numbers(device, finds_triton, monkeypatch):
    monkeypatch.setattr("torch.utils._triton.has_triton", lambda: finds_triton)
    planned, q = [], torch.zeros(1, 16 + finds_triton, 1, 16, dtype=FP16, device=device)
    monkeypatch.setattr(operators, "plan", lambda operands: planned.append(unpack(operands.mods)) or [])
    compiled = torch.compile(tileattn.attention, fullgraph=True, backend="eager")
    calls = (doubled, (2,)), (halved, (2,)), (halved, (3,)), (doubled, (0.5,))
    for mod, args in calls:
        compiled(q, q, q, score_mod=mod, mod_args=args)
    assert planned == [{"score_mod": call} for call in calls]


@pytest.mark.parametrize("layout", ["hnd", "vllm"])
def test_inductor_keeps_an_append_before_its_attention_and_merge(device, layout):
    def shards(cache, k, slots, q, table, lengths):
        tileattn.append_kv(cache, k, k, slots)
        return tileattn.merge_states(*zip(*[tileattn.paged_attention(q, cache, table, lengths, return_lse=True)] * 2))  # noqa: B905

    results = []
    for function in torch.compile(shards, fullgraph=True), shards:
        call = build(DECODE.but(layout=layout), device)
        k, slots = call.normal("k", 2, 2, 32).half(), 16 * call.block_table[0, :2]
        results.append([*function(call.cache, k, slots, call.q, call.block_table, call.seq_lens), call.memory()])
    assert all(map(torch.equal, *results))


SHARED_STORAGE = {
    "stacked": lambda new: [new(2, 8, 16, 2, 32).unbind(0)],
    "side_by_side": lambda new: [new(8, 16, 2, 64).chunk(2, -1)],
    "layers": lambda new: [layer.unbind(0) for layer in new(2, 2, 8, 16, 2, 32)],
}


@each("layers, dynamic", {name: (layers, name != "stacked") for name, layers in SHARED_STORAGE.items()})
def test_inductor_does_not_copy_a_cache_whose_tensors_share_a_buffer(device, layers, dynamic):
    def steps(caches, q, table, lengths):
        for cache in caches:
            q = tileattn.decode_step(q, q, q, cache, table, lengths)
        return q

    def new_caches():
        return [tileattn.PagedKV(*kv) for kv in layers(lambda *shape: torch.ones(shape, dtype=FP16, device=device))]

    q = torch.randn(3, 1, 2, 32, dtype=FP16, device=device)
    args = q, torch.arange(6, device=device).view(3, 2), torch.tensor([20, 3, 17], device=device)
    caches, twins = new_caches(), new_caches()
    out, (code,) = run_and_get_code(torch.compile(steps, fullgraph=True, dynamic=dynamic), caches, *args)
    assert "_fused" not in code and "clone" not in code and "copy_" not in code
    assert torch.equal(out, steps(twins, *args)) and torch.equal(memory(caches[0].k), memory(twins[0].k))


class Layer(torch.nn.Module):
    def __init__(self, k, v):
        super().__init__()
        self.cache = tileattn.PagedKV(k, v)

    def forward(self, q, table, lengths):
        return tileattn.decode_step(q, q, q, self.cache, table, lengths)


def test_layers_of_one_buffer_compiled_one_by_one_share_their_graphs(device):
    kv, twin = (torch.ones(2, 10, 4, 16, 1, 16, dtype=FP16, device=device) for _ in range(2))
    paging = torch.tensor([[3, 1]], device=device), torch.tensor([20], device=device)
    counter = CompileCounterWithBackend("inductor")
    for layer in range(10):
        q = torch.randn(1, 1, 1, 16, dtype=FP16, device=device)
        compiled = torch.compile(Layer(*kv[:, layer]), fullgraph=True, backend=counter)
        assert torch.equal(compiled(q, *paging), Layer(*twin[:, layer])(q, *paging))
    assert torch.equal(kv, twin) and counter.frame_count <= 2


def with_a_split_count(call, splits):
    return tileattn.paged_attention(call["q"], call["cache"], call["block_table"], call["seq_lens"], num_splits=splits)


def with_flash_attn(call, splits):
    cache, paging = call["cache"], {"block_table": call["block_table"], "cache_seqlens": call["seq_lens"]}
    return flash_attn.flash_attn_with_kvcache(call["q"], cache.k, cache.v, num_splits=splits, causal=True, **paging)


def with_maxima_from_the_offsets(function, to_number):
    def attend(call, _):
        offsets = call["cu_seqlens_q"], call["cu_seqlens_k"]
        return function(call["q"], call["k"], call["v"], *offsets, *(to_number(each.diff().max()) for each in offsets))

    return attend


def with_options_in_tensors(call, _):
    window, scale = call["cu_seqlens_k"].cpu()[1:3] // 9, call["cu_seqlens_q"].cpu()[1] / 100
    return with_maxima_from_the_offsets(partial(tileattn.varlen_attention, window=window, scale=scale), int)(call, _)


UNPADDED = VARLEN.but(padding=0)
RUN_TIME_NUMBERS = {
    "num_splits": (DECODE, with_a_split_count),
    "flash_attn_with_kvcache": (DECODE, with_flash_attn),
    "maxima_by_item": (UNPADDED, with_maxima_from_the_offsets(tileattn.varlen_attention, torch.Tensor.item)),
    "maxima_as_tensors": (UNPADDED, with_maxima_from_the_offsets(flash_attn.flash_attn_varlen_func, lambda x: x)),
    "options_as_tensors": (UNPADDED, with_options_in_tensors),
}


@each("case, function", RUN_TIME_NUMBERS)
def test_numbers_known_only_at_run_time_give_one_graph_with_the_eager_bits(device, case, function):
    counter = CompileCounterWithBackend("inductor")
    compiled = torch.compile(function, fullgraph=True, dynamic=True, backend=counter)
    compilations = []
    for more in 2, 3:
        call = build(case.but(lengths=tuple((q + more, k + more) for q, k in case.lengths)), device).arguments()
        assert torch.equal(compiled(call, more), function(call, more))
        compilations.append(counter.frame_count)
    assert compilations[0] == compilations[1]


def test_a_compiled_paged_call_refuses_backward_only_when_it_runs(device):
    call = build(DECODE, device)
    compiled = torch.compile(tileattn.paged_attention, fullgraph=True, backend="aot_eager")
    out = call.kernel(compiled, q=call.q.requires_grad_())["out"]
    with pytest.raises(RuntimeError, match="no backward"):
        out.sum().backward()


class Operators(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = {}

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if operator.namespace == "tileattn":
            self.calls[operator] = args
        return operator(*args, **kwargs or {})


def test_opcheck(device):
    """On the arguments that the public functions pass, less the NaN that opcheck would take for a difference."""
    small = {"heads": 2, "kv_heads": 1, "lengths": ((3, 9),) * 2}
    with Operators() as seen:
        results = build(
            BACKWARD.but(sinks=True, mask="qk", bias="hk", dropout=0.2, score_mod=True, **small), device
        ).kernel()
        keep_pattern(torch.tensor([1], device=device), 0.2, 1, 1, 3, 9)
        apply_rotary_emb(results["out"], *torch.randn(2, 3, 8, device=device))
        for case in DECODE, STEP:
            build(case.but(tree=True, mask_mod=True, **small), device).kernel()
        tileattn.merge_states([results["out"]] * 2, [results["lse"]] * 2)
        build(DECODE.but(**small), device).kernel()
        build(SPARSE.but(**small), device).kernel()
        step = build(STEP.but(kv_dtype=INT8, rotary_dim=16, **small), device)
        step.kernel()
        tileattn.append_kv(step.cache, step.new["k"][0], step.new["v"][0], step.indices([0, -1, 5]))
    assert {operator.__name__.partition(".")[0] for operator in seen.calls} == set(torch.ops.tileattn) - {
        "refuse_backward"  # which only ever raises
    }
    for operator, args in seen.calls.items():
        args = [x.detach().nan_to_num(neginf=-torch.inf) if torch.is_tensor(x) else x for x in args]
        if operator in (torch.ops.tileattn.attention.default, torch.ops.tileattn.merge_states.default):
            args[0].requires_grad_()
        assert set(torch.library.opcheck(operator, args).values()) == {"SUCCESS"}


@pytest.mark.parametrize("dtype", [FP16, BF16], ids=str)
def test_autocast_casts_mixed_inputs_and_gradients_come_back_in_their_types(device, dtype):
    call = build(DENSE.but(dtype=FP32), device)
    q, k, v = call.q.requires_grad_(), call.k.half(), call.v
    with torch.autocast(device.type, dtype):
        out = tileattn.attention(q, k, v)
    assert torch.equal(out, tileattn.attention(q.to(dtype), k.to(dtype), v.to(dtype)))
    out.sum().backward()
    assert (out.dtype, q.grad.dtype) == (dtype, FP32)


@pytest.mark.parametrize("kv_dtype, expected", [(None, FP16), (INT8, BF16)], ids=str)
def test_under_autocast_an_unquantised_cache_sets_the_type(device, kv_dtype, expected):
    call = build(STEP.but(kv_dtype=kv_dtype), device)
    with torch.autocast(device.type, BF16):
        assert call.kernel(q=call.q.float())["out"].dtype == expected


def test_a_second_derivative_is_refused(device):
    call = build(DENSE, device)
    (dq,) = torch.autograd.grad(call.kernel(q=call.q.requires_grad_())["out"].sum(), call.q, create_graph=True)
    with pytest.raises(RuntimeError, match="no second derivative"):
        dq.sum().backward()
