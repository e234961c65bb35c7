"""The operations on which Triton's interpreter and a GPU disagree, and the loads and stores that observers watch."""

import dataclasses
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import numpy as np
import triton.language as tl
from triton._C.libtriton import interpreter as native
from triton._C.libtriton import ir
from triton.runtime.interpreter import InterpreterBuilder, TensorHandle

from tileattn.interpreter import ptx
from tileattn.interpreter.floats import HELD_AS_BITS, NUMPY_TYPES, decode, encode, encode_towards_zero
from tileattn.interpreter.memory import Kind, Memory


def values_of(handle: TensorHandle) -> np.ndarray:
    return decode(handle.data, handle.dtype.scalar)


def handle_of(values: np.ndarray, dtype: tl.dtype) -> TensorHandle:
    return TensorHandle(encode(values, dtype.scalar), dtype.scalar)


class Builder(InterpreterBuilder):
    memory: Memory  # of the running launch

    def __init__(self) -> None:
        super().__init__()
        self.options: Any = dataclasses.replace(self.options, sanitize_overflow=False)

    def get_bf16(self, value: float) -> TensorHandle:
        return handle_of(np.array([value], np.float32), tl.bfloat16)

    def get_all_ones_value(self, dtype: tl.dtype) -> TensorHandle:
        return handle_of(np.array([-1]), dtype)

    def cast_impl(self, source: TensorHandle, dtype: tl.dtype) -> TensorHandle:
        return handle_of(values_of(source), dtype)

    def create_fp_to_fp(self, source: TensorHandle, dtype: tl.dtype, rounding: Any) -> TensorHandle:
        if not {source.dtype.scalar.name, dtype.scalar.name} <= {*HELD_AS_BITS, "fp16", "fp32", "fp64"}:
            return super().create_fp_to_fp(source, dtype, rounding)
        convert = encode_towards_zero if rounding == ir.ROUNDING_MODE.RTZ else encode
        return TensorHandle(convert(values_of(source), dtype.scalar), dtype.scalar)

    def unary_op(self, operand: TensorHandle, op: Callable[..., np.ndarray]) -> TensorHandle:
        return handle_of(op(values_of(operand)), operand.dtype)

    def binary_op(self, lhs: TensorHandle, rhs: TensorHandle, op: Callable[..., np.ndarray]) -> TensorHandle:
        if lhs.data.dtype == bool:  # a one-bit integer, which wraps
            return handle_of(op(lhs.data.astype(np.uint8), rhs.data.astype(np.uint8)) & 1, tl.int1)
        result = op(values_of(lhs), values_of(rhs))
        return handle_of(result, tl.int1 if result.dtype == bool else lhs.dtype)

    def create_minnumf(self, lhs: TensorHandle, rhs: TensorHandle) -> TensorHandle:
        return self.binary_op(lhs, rhs, np.fmin)

    def create_maxnumf(self, lhs: TensorHandle, rhs: TensorHandle) -> TensorHandle:
        return self.binary_op(lhs, rhs, np.fmax)

    def create_clampf(self, x: TensorHandle, low: TensorHandle, high: TensorHandle, nans: Any) -> TensorHandle:
        larger, smaller = (np.fmax, np.fmin) if nans == ir.PROPAGATE_NAN.NONE else (np.maximum, np.minimum)
        return self.binary_op(self.binary_op(x, low, larger), high, smaller)

    def create_fma(self, x: TensorHandle, y: TensorHandle, z: TensorHandle) -> TensorHandle:
        return handle_of(values_of(x).astype(np.float64) * values_of(y) + values_of(z), z.dtype)

    def create_dot(self, a: TensorHandle, b: TensorHandle, acc: TensorHandle, precision: Any, *_: Any) -> TensorHandle:
        wide = np.promote_types(acc.data.dtype, np.float32) if acc.dtype.is_floating() else acc.data.dtype
        left, right = (values_of(operand).astype(wide, copy=False) for operand in (a, b))
        if a.dtype.is_fp32() and precision == ir.INPUT_PRECISION.TF32:  # tensor cores ignore the last 13 bits
            left, right = ((operand.view(np.uint32) & 0xFFFFE000).view(np.float32) for operand in (left, right))
        return handle_of(left @ right + acc.data, acc.dtype)

    def create_inline_asm(
        self, snippet: str, constraints: str, inputs: list[TensorHandle], types: list[tl.dtype], pure: bool, pack: int
    ) -> SimpleNamespace:
        output_types = [NUMPY_TYPES[dtype.scalar.name] for dtype in types]
        outputs = ptx.evaluate(snippet, [handle.data for handle in inputs], output_types, pack)
        return SimpleNamespace(get_result=lambda index: TensorHandle(outputs[index], types[index].scalar))

    def create_assume(self, condition: TensorHandle) -> None:
        if not condition:
            raise AssertionError("tl.assume was given a false condition")

    def _addresses(self, kind: Kind, pointers: TensorHandle, mask: TensorHandle | None) -> np.ndarray:
        width = NUMPY_TYPES[pointers.get_element_ty().name].itemsize
        return self.memory.resolve(kind, pointers.data, None if mask is None else np.asarray(mask.data), width)

    def create_masked_load(
        self, pointers: TensorHandle, mask: TensorHandle, other: TensorHandle | None, *_: Any, **__: Any
    ) -> TensorHandle:
        dtype = pointers.get_element_ty()
        fill = np.zeros(pointers.data.shape, NUMPY_TYPES[dtype.name]) if other is None else other.data
        addresses = self._addresses("load", pointers, mask)
        return TensorHandle(native.load(addresses, mask.data, fill, NUMPY_TYPES[dtype.name]), dtype)

    def create_masked_store(self, pointers: TensorHandle, value: TensorHandle, mask: TensorHandle, *_: Any) -> None:
        native.store(self._addresses("store", pointers, mask), np.ascontiguousarray(value.data), mask.data)

    def create_atomic_cas(self, pointers: TensorHandle, *rest: Any) -> TensorHandle:
        return super().create_atomic_cas(TensorHandle(self._addresses("atomic", pointers, None), pointers.dtype), *rest)

    def create_atomic_rmw(
        self, op: Any, pointers: TensorHandle, value: TensorHandle, mask: TensorHandle, *rest: Any
    ) -> TensorHandle:
        addresses = TensorHandle(self._addresses("atomic", pointers, mask), pointers.dtype)
        return super().create_atomic_rmw(op, addresses, value, mask, *rest)
