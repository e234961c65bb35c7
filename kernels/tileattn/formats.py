"""Everything that the host knows about the types in which a KV cache can be stored."""

import dataclasses
from dataclasses import dataclass

import torch

from tileattn.device.common import unpack
from tileattn.device.common.spec import Codec


@dataclass(frozen=True)
class CacheFormat:
    name: str  # as `PagedKV.allocate` and `--kv-dtype` take it
    dtype: torch.dtype  # of its tensors
    codec: Codec | None = None  # None for a type that is stored as it is, with no scale
    sm_80_unpack_ptx: str | None = None  # where the codec's own needs sm_89

    @property
    def quantised(self) -> bool:
        return self.codec is not None

    @property
    def kernel_dtype(self) -> torch.dtype:
        """The type of the kernels' pointer. Codes travel as bytes, because on sm_80 an e4m3 pointer cannot compile."""
        return torch.uint8 if self.quantised else self.dtype

    @property
    def bits(self) -> int:
        return self.codec.bits if self.codec else 8 * self.dtype.itemsize

    def row_bytes(self, dim: int) -> int:
        return dim * self.bits // 8

    def codec_for(self, arch: int) -> Codec | None:
        if self.codec and self.sm_80_unpack_ptx and arch < 89:
            return dataclasses.replace(self.codec, unpack_ptx=self.sm_80_unpack_ptx)
        return self.codec


INT4 = CacheFormat(
    "int4",
    torch.uint8,
    Codec(unpack_ptx=unpack.INT4, largest=7.5, mantissa_bits=0, min_exponent=0, bits=4, unit=unpack.INT4_UNIT),
)
FORMATS = {
    each.dtype: each
    for each in (
        CacheFormat("fp16", torch.float16),
        CacheFormat("bf16", torch.bfloat16),
        CacheFormat("fp32", torch.float32),
        CacheFormat(
            "fp8",
            torch.float8_e4m3fn,
            Codec(unpack_ptx=unpack.E4M3, largest=448.0, mantissa_bits=3, min_exponent=-6),
            sm_80_unpack_ptx=unpack.E4M3_BY_BITS,
        ),
        CacheFormat(
            "e5m2", torch.float8_e5m2, Codec(unpack_ptx=unpack.E5M2, largest=57344.0, mantissa_bits=2, min_exponent=-14)
        ),
        CacheFormat("int8", torch.int8, Codec(unpack_ptx=unpack.INT8, largest=127.0, mantissa_bits=0, min_exponent=0)),
        INT4,
    )
}


def format_named(argument: str, dtype: torch.dtype | str) -> CacheFormat:
    """Return the format with this name or dtype. uint8 alone does not say what its bytes hold."""
    dtypes = [each.dtype for each in FORMATS.values() if each is not INT4]
    for each in FORMATS.values():
        if dtype == each.name if isinstance(dtype, str) else dtype is each.dtype and dtype in dtypes:
            return each
    known = *map(str, dtypes), *(repr(each.name) for each in FORMATS.values())
    raise (ValueError if isinstance(dtype, str) else TypeError)(
        f"{argument} must be one of {', '.join(known)}, got {dtype!r}"
    )


def dim_of(x: torch.Tensor) -> int:
    """Return the channels in a row of K or V."""
    return 2 * x.shape[-1] if x.dtype == INT4.dtype else x.shape[-1]
