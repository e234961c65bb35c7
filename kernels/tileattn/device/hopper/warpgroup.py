"""What the consumer warpgroups of the Hopper kernels share: wgmma's layouts, its register operand, and taking turns."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

ROWS = gl.constexpr(64)  # of one warpgroup's product

# Triton numbers its own named barriers from 0, two and then one for each further partition.
FIRST_TURN_BARRIER = gl.constexpr(13)

# A barrier among the warps of one partition. Triton 3.6 has the second name.
sync_partition = getattr(gl, "barrier", None) or gl.thread_barrier


@gluon.constexpr_function
def mma_layout(columns: int) -> gl.NVMMADistributedLayout:
    """The layout of one warpgroup's (ROWS, columns) accumulator."""
    return gl.NVMMADistributedLayout(version=[3, 0], warps_per_cta=[4, 1], instr_shape=[16, columns, 16])


@gluon.jit
def per_row(x: gl.tensor, like: gl.tensor) -> gl.tensor:
    """Make a vector with a value for each row broadcast against an accumulator of any width, at no cost."""
    return gl.convert_layout(x, gl.SliceLayout(1, like.type.layout), assert_trivial=True)[:, None]


@gluon.jit
def as_rows_of(x: gl.tensor, like: gl.tensor) -> gl.tensor:
    """Give a vector with a value for each row the layout of another, at no cost."""
    return gl.convert_layout(x, like.type.layout, assert_trivial=True)


@gluon.jit
def thread_sums(x: gl.tensor) -> gl.tensor:
    """Return (ROWS, 8) partial sums of an accumulator's rows. Columns that are 8 apart lie in one thread."""
    return gl.convert_layout(gl.sum(x.reshape([ROWS, x.shape[1] // 8, 8]), 1), mma_layout(8), assert_trivial=True)


@gluon.jit
def pack_pairs(x: gl.tensor, dtype: gl.constexpr) -> gl.tensor:
    """Round fp32 to pairs of `dtype`, held in the int32 of each even column.

    A 16-bit tensor that is carried round a loop is split and joined again, at one PRMT a value.
    """
    if dtype == gl.bfloat16:
        code: gl.constexpr = "cvt.rn.bf16x2.f32 $0, $3, $2; mov.b32 $1, 0;"
    else:
        code: gl.constexpr = "cvt.rn.f16x2.f32 $0, $3, $2; mov.b32 $1, 0;"  # type: ignore[no-redef]
    return gl.inline_asm_elementwise(code, "=r,=r,r,r", [x], gl.int32, is_pure=True, pack=2)


@gluon.jit
def as_pairs(x: gl.tensor) -> gl.tensor:
    """The same for a tensor that already has 16 bits, at no cost."""
    return gl.inline_asm_elementwise("mov.b32 $0, $2; mov.b32 $1, 0;", "=r,=r,r", [x], gl.int32, is_pure=True, pack=2)


@gluon.jit
def as_operand(pairs: gl.tensor, dtype: gl.constexpr, acc: gl.tensor) -> gl.tensor:
    """Turn the result of pack_pairs into the left operand of a product that adds to `acc`, at no cost."""
    x = gl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r,r", [pairs], dtype.value, is_pure=True, pack=2)
    return gl.convert_layout(x, gl.DotOperandLayout(0, acc.type.layout, 2), assert_trivial=True)


@gluon.jit
def run_ptx(code: gl.constexpr) -> None:
    gl.inline_asm_elementwise(code + " mov.b32 $0, 0;", "=r", [], gl.int32, is_pure=False, pack=1)


@gluon.jit
def await_turn(consumer: gl.constexpr) -> None:
    """Wait until another warpgroup has called give_turn(consumer). Gluon has no named barriers of its own."""
    code: gl.constexpr = "bar.sync $1, 256; mov.b32 $0, 0;"
    gl.inline_asm_elementwise(code, "=r,n", [FIRST_TURN_BARRIER + consumer], gl.int32, is_pure=False, pack=1)


@gluon.jit
def give_turn(consumer: gl.constexpr) -> None:
    code: gl.constexpr = "bar.arrive $1, 256; mov.b32 $0, 0;"
    gl.inline_asm_elementwise(code, "=r,n", [FIRST_TURN_BARRIER + consumer], gl.int32, is_pure=False, pack=1)
