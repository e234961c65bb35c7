"""One attention call: what an operator receives, and the kernel arguments that all its launches share."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from tileattn.checks import LONGEST
from tileattn.config import Bucket, Config
from tileattn.device.attend import Queries
from tileattn.device.keys import Keys
from tileattn.device.scores import Scoring
from tileattn.device.sequences import Index
from tileattn.device.spec import Spec
from tileattn.device.views import View
from tileattn.gpu import Gpu, gpu_of
from tileattn.launch.arguments import alignment, cdiv, head_view, power_of_two, rows, spec, view

CODES = {torch.float8_e4m3fn: "e4m3", torch.float8_e5m2: "e5m2", torch.int8: "int8"}
NAMES = {dtype: str(dtype).removeprefix("torch.") for dtype in (torch.float16, torch.bfloat16, torch.float32, *CODES)}
L2_SHARE = 0.6  # what can be counted on to stay there
# Past these, the factors on either side of the tanh would leave fp32's range.
LEAST_SOFTCAP = 2.0**-40  # every weight is already the same
NO_SOFTCAP = 2.0**64  # changes no score below 2**52
LEAST_PLAIN_SCALE = 2.0**-100  # the softmax divides by it


class KV(NamedTuple):
    """A cache, or the k and v of a dense call."""

    k_cache: Tensor
    v_cache: Tensor
    k_scale: Tensor | None = None
    v_scale: Tensor | None = None
    k_offset: Tensor | None = None
    rotate: bool = False
    early_queries: bool = True  # whether queries before position 0 attend, or are padding


class Paging(NamedTuple):
    block_table: Tensor
    seq_lens: Tensor


class Packing(NamedTuple):
    cu_seqlens_q: Tensor | None
    cu_seqlens_k: Tensor | None
    max_seqlen_q: int  # hints
    max_seqlen_k: int


class Options(NamedTuple):
    alibi_slopes: Tensor | None
    sinks: Tensor | None
    scale: float | None
    left: int  # -1: no bound
    right: int
    softcap: float


class Plan(NamedTuple):
    config: list[int] | None
    num_splits: int = 0  # 0 leaves it to the config
    batch_invariant: bool = False


def keys_of(kv: KV, gpu: Gpu, paged: bool) -> tuple[Keys, dict[str, Any]]:
    """The kernels' argument, and the fields of Spec that describe it."""
    k, v, k_scale, v_scale, k_offset, rotate, early_queries = kv
    shape, code = k.shape, CODES.get(k.dtype, "")
    pages, page_size = shape[:2] if paged else (0, 0)
    facts: dict[str, Any] = {
        "kv_heads": shape[-2],
        "dim": shape[-1],
        "block_d": max(power_of_two(shape[-1]), 32 if code else 16),  # a product is at least 16 channels deep
        "page_size": page_size if page_size == power_of_two(page_size) else 0,
        "rotate": rotate,
        "early_queries": early_queries,
    }
    scales: list[Any] = [None, None]
    if k_scale is not None and v_scale is not None:
        k, v = k.view(torch.uint8), v.view(torch.uint8)  # on sm_80 an e4m3 pointer does not compile
        facts["code"] = "e4m3 by bits" if code == "e4m3" and gpu.arch < 89 else code
        for i, (name, scale) in enumerate((("k_token_scales", k_scale), ("v_token_scales", v_scale))):
            facts[name] = scale.shape == shape[:3]
            scales[i] = view(scale) if facts[name] else View(scale, 0, 0, scale.stride(0) if scale.numel() > 1 else 0)
    offset = None if k_offset is None else View(k_offset.contiguous(), 0, 0, shape[-1])
    packed = len(shape) == 3
    return Keys(view(k, packed), view(v, packed), scales[0], scales[1], offset, pages, page_size), facts  # type: ignore[arg-type]


class Call:
    def __init__(
        self,
        q: Tensor,
        out: Tensor,
        lse: Tensor | None,
        kv: KV,
        paging: Paging | None,
        packing: Packing,
        options: Options,
    ) -> None:
        q, shape = rows(q), q.shape
        self.q, self.kv, self.packing, self.device = q, kv, packing, q.device
        self.gpu, self.paged, self.packed = gpu_of(self.device), paging is not None, len(shape) == 3
        self.queries = Queries(view(q, self.packed), view(out, self.packed), view(lse, self.packed))
        self.keys, self.facts = keys_of(kv, self.gpu, self.paged)
        self.kv_heads = self.facts["kv_heads"]
        self.group = shape[-2] // self.kv_heads

        cu_q, cu_k = (None if cu is None else cu.contiguous() for cu in packing[:2])
        self.batch, self.q_size = shape[0] if cu_q is None else len(cu_q) - 1, shape[-3]
        if paging is None:
            self.index, self.k_size, table_stride = Index(cu_q, cu_k, None, None), kv.k_cache.shape[-3], 0
        else:
            table = rows(paging.block_table)
            self.index = Index(cu_q, None, paging.seq_lens.contiguous(), table)
            self.k_size, table_stride = min(table.shape[1] * self.keys.page_size, LONGEST), table.stride(0)
        self.index_dtype = paging and paging.block_table.dtype  # page ids pass through shared memory too
        self.sizes = self.batch, self.q_size, self.k_size, table_stride

        slopes, sinks, scale, left, right, softcap = options
        scale = shape[-1] ** -0.5 if scale is None else scale
        softcap = max(softcap, LEAST_SOFTCAP) if 0 < softcap < NO_SOFTCAP else 0.0
        self.scoring = Scoring(scale, softcap, max(left, 0), max(right, 0), head_view(slopes), head_view(sinks))
        self.facts.update(
            group=self.group,
            align=alignment(self.queries.q, self.queries.out, self.keys.k, self.keys.v),
            left=left >= 0,
            right=right >= 0,
            softcap=softcap > 0,
            plain=scale >= LEAST_PLAIN_SCALE and not softcap and slopes is None and kv.k_scale is None,
            fp32=q.dtype == torch.float32,
            packed=self.packed,
        )

    def spec(self, config: Config, block_n: int | None = None, **more: Any) -> Spec:
        return spec(**self.facts, **more, block_m=config.block_m, block_n=block_n or config.block_n)

    def bucket(self, kernel: str, q_len: int) -> Bucket:
        return Bucket(
            kernel,
            NAMES[self.q.dtype],
            NAMES[self.kv.k_cache.dtype],
            self.facts["dim"],
            self.paged,
            self.facts["right"],
            power_of_two(q_len * self.group),
            power_of_two(self.packing.max_seqlen_k),
            power_of_two(self.batch * self.kv_heads),
        )

    def tiles(self, rows: int, block_m: int) -> int:
        """The grid that order.py expects for this many rows along the token axis."""
        tiles = cdiv(rows, block_m)
        return self.kv_heads * (tiles + self.batch + 1 if self.packed else tiles * self.batch)

    def section(self, rows: int) -> int:
        """How many streams, each of two tensors with this many rows, to keep in L2 at a time."""
        stream_bytes = 2 * max(rows, 1) * self.facts["dim"] * self.kv.k_cache.itemsize
        return max(1, min(int(L2_SHARE * self.gpu.l2_bytes) // stream_bytes, self.batch * self.kv_heads))

    def may_use_tma(self, config: Any) -> bool:
        return config.tma and self.gpu.arch >= 90 and not self.paged
