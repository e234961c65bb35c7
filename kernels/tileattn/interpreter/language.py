"""Binds triton.language to the interpreter for the length of a launch."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from types import SimpleNamespace
from typing import Any

import numpy as np
import triton.language as tl
from triton.runtime import interpreter as stock
from triton.runtime.jit import JITFunction

from tileattn.interpreter.builder import handle_of, values_of
from tileattn.interpreter.rewrite import loop_range, rewritten

_MISSING = object()
_OPERATORS = "add sub mul truediv floordiv mod and or xor lshift rshift lt le gt ge eq ne".split()


def _multiple_of(x: Any, divisors: Any) -> Any:
    """The hint is about the first value of each run of consecutive values; for pointers it is in bytes."""
    tensor = stock.interpreter_semantic.to_tensor(x)
    data = tensor.handle.data
    step = tensor.dtype.element_ty.itemsize if tensor.dtype.is_ptr() else 1
    divisors = divisors if isinstance(divisors, list | tuple | tl.tuple) else [divisors]
    for axis, divisor in zip(range(data.ndim), map(int, divisors), strict=True):
        wrong = data % divisor != 0
        if wrong.any() and (wrong := wrong & (np.diff(data, axis=axis, prepend=data.take([0], axis)) != step)).any():
            raise AssertionError(f"tl.multiple_of was told {divisor}, but got {data[wrong][0]}")
    return x


def _fold(ufunc: np.ufunc, x: tl.tensor, axis: int | None, keep_dims: bool) -> tl.tensor:
    values = values_of(x.handle)
    result = np.asarray(ufunc.reduce(values, axis, values.dtype, keepdims=keep_dims))
    dtype = tl.block_type(x.dtype, list(result.shape)) if result.shape else x.dtype
    return tl.tensor(handle_of(np.atleast_1d(result), x.dtype), dtype)


def _reduce(x: Any, axis: Any, combine: Any, keep_dims: bool = False, **_: Any) -> Any:
    ufuncs = {"_sum_combine": np.add, "_elementwise_max": np.fmax, "_elementwise_min": np.fmin}
    if combine.fn.__module__ == tl.standard.__name__ and combine.__name__ in ufuncs:
        return _fold(ufuncs[combine.__name__], x, tl.core._unwrap_if_constexpr(axis), bool(keep_dims))
    return stock.ReduceOps(axis, combine, keep_dims).apply(x)


def _yielding_to_tensors(method: Callable[..., Any]) -> Callable[..., Any]:
    """constexpr * tensor is a tensor, and not a constexpr that holds one."""
    return lambda self, other: NotImplemented if isinstance(other, tl.tensor) else method(self, other)


def _mends() -> Iterator[tuple[Any, str, Any]]:
    yield tl.tensor, "__index__", lambda self: int(self.handle.data.item())
    for module in (tl, tl.core):
        yield module, "range", loop_range
        yield module, "multiple_of", _multiple_of
        yield module, "reduce", _reduce
    for name in (f"__{operator}__" for operator in _OPERATORS):
        yield tl.constexpr, name, _yielding_to_tensors(getattr(tl.constexpr, name))
    # Triton's own library is made of JITFunctions if it was imported before TRITON_INTERPRET was set.
    yield JITFunction, "__call__", call
    for name, member in vars(tl.tensor).items():
        if isinstance(member, JITFunction):
            yield tl.tensor, name, rewritten(member.fn)


def call(function: Any, *args: Any, **kwargs: Any) -> Any:
    """A call from one @triton.jit function to another."""
    return rewritten(function.fn)(*args, **kwargs)


@functools.cache
def _patches() -> list[tuple[Any, str, Any]]:
    """Triton's own patches, which it would work out again at every call of a device function, and then ours."""
    scope = stock._patch_lang(SimpleNamespace(__globals__={"tl": tl, "core": tl.core}))
    patches = {(owner, name): vars(owner)[name] for owner, name, _ in scope._changes}
    scope.restore()
    patches |= {(owner, name): value for owner, name, value in _mends()}
    return [(owner, name, value) for (owner, name), value in patches.items()]


@contextlib.contextmanager
def interpreted() -> Iterator[None]:
    originals = [(owner, name, vars(owner).get(name, _MISSING)) for owner, name, _ in _patches()]
    for owner, name, value in _patches():
        setattr(owner, name, value)
    try:
        with np.errstate(all="ignore"):  # a GPU overflows in silence
            yield
    finally:
        for owner, name, value in originals:
            delattr(owner, name) if value is _MISSING else setattr(owner, name, value)
