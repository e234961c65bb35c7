"""Converts 8-bit and 4-bit codes to fp16, exactly, at about one instruction per value.

A cast costs a slow conversion for each value, and 8-bit tiles reach the tensor cores through narrow shared-memory
loads. So a tile travels as 16-bit words, and is unpacked into parts: its even and its odd channels, or with 4 bits
every fourth channel. The order of the channels does not change a dot product, so the parts stay apart until the end.

Each snippet takes two words in $1. It leaves their first codes in `even` and their second in `odd`, and any others in
`third` and `fourth`. formats.py names the one that a format uses, and it arrives in `Channels.codec`.
"""

import triton
import triton.language as tl

from tileattn.device.common.spec import ConstChannels
from tileattn.device.common.views import row_elements

E4M3 = """
    .reg .b32 sorted; .reg .b16 low, high;
    prmt.b32 sorted, $1, 0, 0x3120;
    mov.b32 {low, high}, sorted;
    cvt.rn.f16x2.e4m3x2 even, low;
    cvt.rn.f16x2.e4m3x2 odd, high;"""

# For sm_80, which lacks that conversion. A code moved into an fp16's fields reads as its value over 256.
# prmt widens each byte with its sign, and the mask keeps the one copy that lands in bit 15.
E4M3_BY_BITS = """
    .reg .b32 a, b, unit;
    mov.b32 unit, 0x5c005c00;
    prmt.b32 a, $1, 0, 0xa280;
    prmt.b32 b, $1, 0, 0xb391;
    shl.b32 a, a, 7;
    shl.b32 b, b, 7;
    and.b32 a, a, 0xbf80bf80;
    and.b32 b, b, 0xbf80bf80;
    mul.f16x2 even, a, unit;
    mul.f16x2 odd, b, unit;"""

# e5m2 is the high byte of an fp16.
E5M2 = """
    prmt.b32 even, $1, 0, 0x2404;
    prmt.b32 odd, $1, 0, 0x3414;"""

# With its sign flipped and 0x64 above it, a byte reads as the fp16 1152 + value. 0x6a is the table of (a & b) ^ c.
INT8 = """
    .reg .b32 bias;
    mov.b32 bias, 0x64806480;
    shr.b32 odd, $1, 8;
    lop3.b32 even, $1, 0x00ff00ff, bias, 0x6a;
    lop3.b32 odd, odd, 0x00ff00ff, bias, 0x6a;
    sub.f16x2 even, even, bias;
    sub.f16x2 odd, odd, bias;"""

# A masked nibble is a subnormal fp16, and one FMA makes it (code - 7.5) / 512. No fp16 factor is large enough for more.
INT4_UNIT = 512.0
INT4 = """
    .reg .b32 upper, low_gain, high_gain, bias;
    mov.b32 low_gain, 0x78007800;
    mov.b32 high_gain, 0x68006800;
    mov.b32 bias, 0xa380a380;
    shr.b32 upper, $1, 8;
    and.b32 even, $1, 0x000f000f;
    and.b32 odd, $1, 0x00f000f0;
    and.b32 third, upper, 0x000f000f;
    and.b32 fourth, upper, 0x00f000f0;
    fma.rn.f16x2 even, even, low_gain, bias;
    fma.rn.f16x2 odd, odd, high_gain, bias;
    fma.rn.f16x2 third, third, low_gain, bias;
    fma.rn.f16x2 fourth, fourth, high_gain, bias;"""


@triton.jit
def unpack(words: tl.tensor, codec: tl.constexpr, shared: tl.constexpr = False) -> tuple:
    """Return a tensor for each code of a 16-bit word, from its lowest bits up.

    Triton has each warp unpack all that it multiplies. With `shared`, the warps divide the work and share the result.
    """
    ptx: tl.constexpr = codec.unpack_ptx
    parts = unpack_part(words, ptx, "even", shared), unpack_part(words, ptx, "odd", shared)
    if codec.bits == 4:
        upper = unpack_part(words, ptx, "third", shared), unpack_part(words, ptx, "fourth", shared)
        parts += upper  # type: ignore[assignment]
    return parts


@triton.jit
def unpack_part(words: tl.tensor, ptx: tl.constexpr, part: tl.constexpr, shared: tl.constexpr) -> tl.tensor:
    """Triton 3.8 would send a second result through shared memory. ptxas drops the work that is not used."""
    block: tl.constexpr = "{ .reg .b32 even, odd, third, fourth;" + ptx + "mov.b32 $0, " + part + "; }"
    return tl.inline_asm_elementwise(block, "=r,r", [words], tl.float16, is_pure=not shared, pack=2)


@triton.jit
def load_unpacked(rows: tl.tensor, mask: tl.tensor, channels: ConstChannels, shared: tl.constexpr) -> tuple:
    """Return the parts of rows of a quantised cache, each (rows, block_d / parts)."""
    count: tl.constexpr = channels.dim // channels.parts  # of words
    block: tl.constexpr = channels.block_d // channels.parts
    rows += 2 * channels.start // channels.parts
    if channels.align > 1:
        pointers, exists = row_elements(rows.to(tl.pointer_type(tl.uint16)), mask, channels.align, count, block)
        words = tl.load(pointers, exists, 0)
    else:  # words at odd addresses cannot be loaded
        pointers, exists = row_elements(rows, mask, 1, 2 * count, 2 * block)
        even, odd = even_and_odd(tl.load(pointers, exists, 0).to(tl.uint16))
        words = even | (odd << 8)
    return unpack(words, channels.codec, shared)


@triton.jit
def even_and_odd(x: tl.tensor) -> tuple:
    return x.reshape(x.shape[0], x.shape[1] // 2, 2).split()


@triton.jit
def split_parts(x: tl.tensor, count: tl.constexpr) -> tuple:
    """Split the channels of x as unpacking does those of the cache."""
    if count == 1:
        parts = (x,)
    elif count == 2:
        parts = even_and_odd(x)
    else:
        even, odd = even_and_odd(x)
        first, third = even_and_odd(even)
        second, fourth = even_and_odd(odd)
        parts = first, second, third, fourth  # type: ignore[assignment]
    return parts


@triton.jit
def join_parts(parts: tl.tuple) -> tl.tensor:
    """Undo `split_parts`."""
    if len(parts) == 1:
        x = parts[0]
    elif len(parts) == 2:
        x = tl.join(parts[0], parts[1])
    else:
        x = tl.join(tl.join(parts[0], parts[2]), tl.join(parts[1], parts[3]))
    return x.reshape(parts[0].shape[0], len(parts) * parts[0].shape[1])
