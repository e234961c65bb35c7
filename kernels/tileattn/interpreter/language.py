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

from tileattn.interpreter import replay
from tileattn.interpreter.rewrite import loop_range, rewritten

_MISSING = object()
_UFUNCS = {
    tl.standard._sum_combine.fn: "add",
    tl.standard._elementwise_max.fn: "fmax",
    tl.standard._elementwise_min.fn: "fmin",
}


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


@functools.partial(replay.bind, "fold")
def _fold(x: tl.tensor, ufunc: str, axis: int | None, keep_dims: bool, _semantic: Any) -> tl.tensor:
    shape = x.handle.data.any(axis, keepdims=keep_dims).shape
    handle = _semantic.builder.create_fold(x.handle, getattr(np, ufunc), axis, shape or (1,))
    return tl.tensor(handle, tl.block_type(x.dtype, list(shape)) if shape else x.dtype)


def _reduce(input: Any, axis: Any, combine_fn: Any, keep_dims: bool = False, **_: Any) -> Any:
    if combine_fn.fn in _UFUNCS:
        return _fold(input, _UFUNCS[combine_fn.fn], tl.core._unwrap_if_constexpr(axis), bool(keep_dims))
    return stock.ReduceOps(axis, combine_fn, keep_dims).apply(input)


def _yielding_to_tensors(method: Callable[..., Any]) -> Callable[..., Any]:
    """constexpr * tensor is a tensor, and not a constexpr that holds one."""
    return lambda self, other: NotImplemented if isinstance(other, tl.tensor) else method(self, other)


def _mends() -> Iterator[tuple[Any, str, Any]]:
    yield tl.tensor, "__index__", lambda self: int(self.handle.data.item())
    yield tl.tensor, "T", property(lambda self: tl.permute(self, 1, 0))
    yield tl.condition, "__bool__", lambda self: bool(self.condition)
    yield stock.TensorHandle, "__post_init__", lambda self: None  # a slow check on the builder itself
    for module in (tl, tl.core):
        yield module, "range", loop_range
        yield module, "multiple_of", _multiple_of
        yield module, "reduce", _reduce
    for name in replay.OPERATORS:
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
    stock._patch_attr = lambda owner, name, builtin, _, scope: scope.set_attr(owner, name, replay.bind(name, builtin))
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
