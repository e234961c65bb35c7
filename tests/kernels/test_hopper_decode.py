"""The warp-specialised decode kernel for a latent cache. Each case of SHAPES costs one compilation.

Every slot that no query sees holds NaN, and every such table entry a page id that is out of range.
"""

import pytest
import torch

from support.case import BF16, E4M3, E5M2, FP16, INT8, Case
from support.hopper import on_sm_90, scheduled  # noqa: F401
from support.judge import check
from tileattn import HopperDecodeConfig

pytestmark = pytest.mark.emulator

ONE, PAIR = HopperDecodeConfig(), HopperDecodeConfig(block_m=128)

# Three SMs cut two of the sequences, and one of those twice.
DEEPSEEK = Case(
    "paged", ((1, 420), (1, 0), (1, 41), (1, 130)), latent=True, heads=64, kv_heads=1, dim=576, v_dim=512, dtype=BF16,
    sinks=True, config=ONE, sm_count=3,
)  # fmt: skip
SMALL = DEEPSEEK.but(dim=192, v_dim=128)
# The second program of a pair has no rows of most sequences, and the longest has two items.
RAGGED = SMALL.but(
    call="ragged", lengths=((1, 150), (7, 400), (0, 5), (3, 2), (4, 70)), padding=2, heads=20, dim=160, dtype=FP16,
    causal=False, window=(200, 5), softcap=5.0, alibi="sequence", page_size=24, index_dtype=torch.int64, config=PAIR,
    sm_count=7,
)  # fmt: skip
SPARSE = SMALL.but(call="sparse", lengths=((1, 183), (1, 0), (3, 17)), padding=1, top_k=150)
FP8 = SMALL.but(kv_dtype=E4M3)

USUAL = {"bf16": DEEPSEEK, "e4m3": FP8}
SHAPES = USUAL | {
    "ragged_with_every_option": RAGGED,
    "sparse": SPARSE,
    "e4m3_at_576": DEEPSEEK.but(kv_dtype=E4M3, heads=128, page_size=64, config=PAIR, sm_count=4),
    "int8_ragged_with_every_option": RAGGED.but(kv_dtype=INT8),
    "int8_sparse": SPARSE.but(kv_dtype=INT8, scale=-0.1, page_size=24, index_dtype=torch.int64),
    "e5m2_fixed_scale": SMALL.but(kv_dtype=E5M2, scales=("tensor", "tensor"), dim=288, v_dim=256, page_size=256),
    "e4m3_sparse_fixed_scale": SPARSE.but(kv_dtype=E4M3, scales=("tensor", "tensor"), dtype=FP16, page_size=1),
    "step": SMALL.but(call="step", lengths=((3, 200), (3, 0), (3, 2)), heads=16, rotary_dim=64, rope_offset=128),
    "tree": SMALL.but(lengths=((9, 260), (9, 9)), heads=16, tree=True, config=HopperDecodeConfig(block_m=192)),
    "mods": SMALL.but(mask_mod=True, score_mod=True, return_lse=False, sinks=False),
    "narrow_tiles": SMALL.but(page_size=32, config=HopperDecodeConfig(block_n=32, num_stages=3)),
}


def shapes(*names, quick=("bf16",), slow=("e4m3", "ragged_with_every_option", "sparse")):
    """The plain run compiles one of them, CI three more, and the long tests the rest."""
    marks = {name: [] if name in quick else [pytest.mark.slow if name in slow else pytest.mark.long] for name in names}
    return pytest.mark.parametrize("case", [pytest.param(SHAPES[name], id=name, marks=marks[name]) for name in names])


@shapes(*SHAPES)
def test_matches_the_reference(device, case):
    check(case, device)
