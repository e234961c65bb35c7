"""Makes each launcher an operator in torch.ops.tileattn, so that torch.compile takes it as one node."""

import typing
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from tileattn.launch import backward, dense, merge, paged
from tileattn.launch.replay import replayed
from tileattn.runtime import is_recording

_LIBRARY = torch.library.Library("tileattn", "DEF")
_SCHEMA_TYPES: dict[Any, str] = {
    Tensor: "Tensor{}",
    Tensor | None: "Tensor{}?",
    int: "SymInt",
    float: "float",
    float | None: "float?",
    bool: "bool",
    list[int] | None: "int[]?",
}
_CACHE = ("k_cache", "v_cache", "k_scale", "v_scale")


def _define(launcher: Callable[..., Any], results: Any = None, writes: tuple[str, ...] = ()) -> Any:
    """The schema is the launcher's signature, with each NamedTuple spread out.

    A launcher either runs its launches and gives tensors, which `results` can allocate without running anything, or
    gives the launches that fill the arguments named in `writes`.
    """
    hints = typing.get_type_hints(launcher)
    returned = ["Tensor" for kind in typing.get_args(hints.pop("return")) if kind is Tensor]
    fields: dict[str, Any] = {}
    cuts = []
    for name, kind in hints.items():
        start, grouped = len(fields), hasattr(kind, "_fields")
        fields |= typing.get_type_hints(kind) if grouped else {name: kind}
        cuts.append((kind if grouped else None, start, len(fields)))

    def regrouped(*args: Any) -> Any:
        return launcher(*[group._make(args[start:end]) if group else args[start] for group, start, end in cuts])

    run = replayed(regrouped) if writes else regrouped

    def fake(*args: Any) -> Any:
        return run(*args) if is_recording() and args[0].is_meta else results and results(*args)

    arguments = [
        f"{_SCHEMA_TYPES[kind].format(f'({name}!)' * (name in writes))} {name}" for name, kind in fields.items()
    ]
    name = launcher.__name__
    _LIBRARY.define(f"{name}({', '.join(arguments)}) -> ({', '.join(returned)})", tags=(torch.Tag.pt2_compliant_tag,))
    _LIBRARY.impl(name, run, "CompositeExplicitAutograd")
    torch.library.register_fake(f"tileattn::{name}", fake, lib=_LIBRARY)
    return getattr(torch.ops.tileattn, name).default


def refuse_backward(gradient: Tensor) -> tuple[Tensor]:
    """An operator, so that compiling a model is no error, and only running this backward pass is."""
    raise RuntimeError("paged_attention and decode_step have no backward; train with attention or varlen_attention")


attention = _define(dense.attention, dense.results)
attention_backward = _define(backward.attention_backward, backward.results)
merge_states = _define(merge.merge_states, merge.results)
append_kv = _define(paged.append_kv, writes=_CACHE)
paged_attention = _define(paged.paged_attention, writes=("out", "lse"))
decode_step = _define(paged.decode_step, writes=("out", "lse", *_CACHE))
no_backward = _define(refuse_backward, torch.empty_like)
