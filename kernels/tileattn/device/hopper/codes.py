"""Converts 8-bit codes to fp16 or bf16, exactly, and keeps the channels in order, as wgmma needs them."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from tileattn.device.common.spec import Codec

# With its sign flipped, a byte is 128 + value. Under 0x64 it reads as the fp16 1152 + value.
# ptxas schedules the subtraction better as an FMA.
INT8_TO_FP16 = gl.constexpr("""{
    .reg .b32 biased, low, high, one, bias;
    mov.b32 one, 0x3c003c00;
    mov.b32 bias, 0xe480e480;
    xor.b32 biased, $2, 0x80808080;
    prmt.b32 low, biased, 0x64806480, 0x5150;
    prmt.b32 high, biased, 0x64806480, 0x5352;
    fma.rn.f16x2 $0, low, one, bias;
    fma.rn.f16x2 $1, high, one, bias; }""")

# bf16 has one mantissa bit too few for that. But its 256 smallest numbers are evenly spaced, so under 0x00 the byte
# reads as (128 + value) * 2**-133. Times 2**127, less 2, that is value / 64.
INT8_TO_BF16 = gl.constexpr("""{
    .reg .b32 biased, low, high, factor, bias;
    mov.b32 factor, 0x7f007f00;
    mov.b32 bias, 0xc000c000;
    xor.b32 biased, $2, 0x80808080;
    prmt.b32 low, biased, 0, 0x4140;
    prmt.b32 high, biased, 0, 0x4342;
    fma.rn.bf16x2 $0, low, factor, bias;
    fma.rn.bf16x2 $1, high, factor, bias; }""")

# The hardware's way to bf16 leads through fp16 and fp32, and ptxas gives it twice the cycles. Here the sign is extended
# and the other seven bits are moved into place, which gives value * 2**-120. A NaN code reads as 480, but only V with
# token scales comes this way, and a token with a NaN has a NaN scale.
E4M3_TO_BF16 = gl.constexpr("""{
    .reg .b32 low, high, factor;
    mov.b32 factor, 0x7b807b80;
    prmt.b32 low, $2, 0, 0x9180;
    prmt.b32 high, $2, 0, 0xb3a2;
    shl.b32 low, low, 4;
    shl.b32 high, high, 4;
    and.b32 low, low, 0x87f087f0;
    and.b32 high, high, 0x87f087f0;
    mul.bf16x2 $0, low, factor;
    mul.bf16x2 $1, high, factor; }""")

E4M3_TO_FP16 = gl.constexpr("""{
    .reg .b16 low, high;
    mov.b32 {low, high}, $2;
    cvt.rn.f16x2.e4m3x2 $0, low;
    cvt.rn.f16x2.e4m3x2 $1, high; }""")

E5M2_TO_FP16 = gl.constexpr("prmt.b32 $0, $2, 0, 0x1404; prmt.b32 $1, $2, 0, 0x3424;")


@gluon.constexpr_function
def code_unit(codec: Codec, dtype: gl.dtype) -> float:
    """Return the factor from the result of `unpack_in_order` to the code's value."""
    return 64.0 if codec.mantissa_bits == 0 and dtype == gl.bfloat16 else 1.0


@gluon.constexpr_function
def _float_type(codec: Codec) -> gl.dtype:
    return {3: gl.float8e4nv, 2: gl.float8e5}[codec.mantissa_bits]


@gluon.jit
def unpack_in_order(codes: gl.tensor, codec: gl.constexpr, dtype: gl.constexpr) -> gl.tensor:
    """A thread's codes must come in runs of four channels."""
    if codec.mantissa_bits == 0:
        ptx: gl.constexpr = INT8_TO_BF16 if dtype == gl.bfloat16 else INT8_TO_FP16
        values = gl.inline_asm_elementwise(ptx, "=r,=r,r", [codes], dtype.value, is_pure=True, pack=4)
    elif codec.mantissa_bits == 3 and dtype == gl.bfloat16:
        values = gl.inline_asm_elementwise(E4M3_TO_BF16, "=r,=r,r", [codes], dtype.value, is_pure=True, pack=4)
    else:
        values = codes.to(_float_type(codec), bitcast=True).to(gl.float16)
        if dtype == gl.bfloat16:
            values = values.to(gl.float32).to(dtype)  # the direct conversion is a slow one for each value
    return values


@gluon.jit
def unpack_words(words: gl.tensor, codec: gl.constexpr) -> gl.tensor:
    """Turn each int32 of four codes into two of fp16 pairs. Unlike bytes, words go round a loop with no shuffling."""
    ptx: gl.constexpr = _to_fp16(codec)
    low, high = gl.inline_asm_elementwise(ptx, "=r,=r,r", [words], (gl.int32, gl.int32), is_pure=True, pack=1)
    return gl.join(low, high).reshape([words.shape[0], 2 * words.shape[1]])


@gluon.constexpr_function
def _to_fp16(codec: Codec) -> str:
    return {0: INT8_TO_FP16, 3: E4M3_TO_FP16, 2: E5M2_TO_FP16}[codec.mantissa_bits].value
