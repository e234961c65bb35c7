"""One description of a call, and a small one for each way through the kernels."""

import dataclasses
from dataclasses import dataclass

import pytest
import torch

from tileattn.config import BackwardConfig, Config, DecodeConfig, PrefillConfig

FP16, BF16, FP32 = torch.float16, torch.bfloat16, torch.float32
E4M3, E5M2, INT8 = EIGHT_BIT = torch.float8_e4m3fn, torch.float8_e5m2, torch.int8
INT4 = torch.uint8


@dataclass(frozen=True)
class Case:
    call: str  # "dense", "varlen", "paged" (4-d q), "ragged" (with cu_seqlens_q), "step" (decode_step) or "sparse"
    lengths: tuple[tuple[int, int], ...]  # (queries, keys) of each sequence
    padding: int = 0  # tokens after the last sequence of a packed batch
    heads: int = 4
    kv_heads: int = 2
    dim: int = 32
    v_dim: int | None = None  # None: as `dim`
    dtype: torch.dtype = FP16
    strides: str = "contiguous"  # of q, k, v and the output's gradient: a key of layouts.STRIDES
    index_dtype: torch.dtype = torch.int32
    sizes: tuple[float, float, float] = (2, 1, 1)  # of q, k and v. Scores of size 2 keep the running maximum moving.
    seed: int = 0

    causal: bool = True
    scale: float | None = None
    window: tuple[int, int] = (-1, -1)
    softcap: float = 0.0
    alibi: str | None = None  # one slope a "head", or a head of each "sequence"
    sinks: bool = False
    mask: str | None = None  # the axes that it has, out of "bhqk", or "mod" for a TileMask.from_mod
    bias: str | None = None  # its axes likewise
    dropout: float = 0.0
    mask_mod: bool = False
    score_mod: bool = False
    tree: bool = False
    return_lse: bool = True
    backward: bool = False

    kv_dtype: torch.dtype | None = None  # a quantised type, or None for a cache in `dtype`
    v_dtype: torch.dtype | None = None  # None: as K
    latent: bool = False
    top_k: int = 0  # of a sparse call, in which each query lists some of its sequence's keys
    scales: tuple[str, str] = ("token", "token")  # K's and V's form: one a "tensor", "head" or "token"
    page_size: int = 16
    layout: str = "hnd"  # a key of layouts.LAYOUTS
    rotate: bool = False
    k_offset: float = 0  # the size of the offset in every eighth channel of K
    rotary_dim: int = 0
    rope_offset: int = 0
    interleaved: bool = False
    own_positions: bool = False

    config: PrefillConfig | DecodeConfig | None = None
    backward_config: Config | None = None
    num_splits: int | None = None
    batch_invariant: bool = False
    hint: int | None = None  # given as max_seqlen_q and max_seqlen_k in place of the truth
    arch: int | None = None  # take this architecture's code paths
    sm_count: int | None = None

    def but(self, **changes):
        return dataclasses.replace(self, **changes)

    def tiled(self, **changes):
        """The same call with these fields changed in each of its configs."""
        configs = {"config": self.config, "backward_config": self.backward_config}
        return self.but(**{name: dataclasses.replace(old, **changes) for name, old in configs.items() if old})

    @property
    def paged(self):
        return self.call in ("paged", "ragged", "step", "sparse")

    @property
    def packed(self):
        return self.call in ("varlen", "ragged", "sparse")

    @property
    def stored(self):
        """The types of K and V in the cache."""
        return self.kv_dtype or self.dtype, self.v_dtype or self.kv_dtype or self.dtype

    def __repr__(self):
        """Only what differs from the defaults, ready to paste into a test."""
        changed = (field.name for field in dataclasses.fields(self) if getattr(self, field.name) != field.default)
        return f"Case({', '.join(f'{name}={getattr(self, name)!r}' for name in changed)})"


# Small tiles, so that short sequences have whole tiles, edge tiles and a ragged end.
PREFILL_TILES = PrefillConfig(block_m=32, block_n=16)
BACKWARD_TILES = BackwardConfig(block_m=32, block_n=16, dq_block_n=16)
DECODE_TILES = DecodeConfig(block_n=16)

DENSE = Case("dense", ((21, 52),) * 2, config=PREFILL_TILES)
VARLEN = Case("varlen", ((19, 50), (0, 3), (7, 4)), padding=3, config=PREFILL_TILES)
BACKWARD = DENSE.but(lengths=((21, 36),) * 2, backward=True, backward_config=BACKWARD_TILES)
VARLEN_BACKWARD = VARLEN.but(lengths=((19, 36), (0, 3), (7, 4)), backward=True, backward_config=BACKWARD_TILES)
DECODE = Case("paged", ((1, 83), (1, 0), (1, 17)), config=DECODE_TILES)
STEP = Case("step", ((3, 50), (3, 0), (3, 2)), config=DECODE_TILES)
PREFILL = Case("paged", ((21, 52), (21, 9)), config=PREFILL_TILES)
MIXED = Case("ragged", ((1, 150), (70, 140), (0, 5), (3, 2)), padding=2)
SPARSE = Case("sparse", ((1, 83), (1, 0), (3, 17)), padding=1, top_k=40, config=DECODE_TILES)

TRAINING = {"dense": DENSE, "varlen": VARLEN, "backward": BACKWARD, "varlen_backward": VARLEN_BACKWARD}
PAGED = {"decode": DECODE, "step": STEP, "prefill": PREFILL, "mixed": MIXED}
PATHS = TRAINING | PAGED


def each(name, values):
    """Parametrise over a dict's values, under its keys."""
    return pytest.mark.parametrize(name, values.values(), ids=values.keys())


def each_change(*changes):
    """Parametrise `change` over dicts of a case's fields."""
    names = (",".join(f"{name}={value}" for name, value in change.items()) for change in changes)
    return pytest.mark.parametrize("change", changes, ids=[n.replace("torch.", "").replace(" ", "") for n in names])
