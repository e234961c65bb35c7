"""Makes each launcher an operator in torch.ops.tileattn, so that torch.compile takes it as one node."""

import itertools
import typing
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from tileattn.launch import backward, dense, merge, paged
from tileattn.runtime import is_recording

_LIBRARY = torch.library.Library("tileattn", "DEF")
_SCHEMA_TYPES: dict[Any, str] = {
    Tensor: "Tensor",
    Tensor | None: "Tensor?",
    int: "SymInt",
    float: "float",
    float | None: "float?",
    bool: "bool",
    list[int] | None: "int[]?",
}
_CACHE = ("k_cache", "v_cache", "k_scale", "v_scale")


def _define(
    launcher: Callable[..., Any], results: Callable[..., Any] | None = None, writes: tuple[str, ...] = ()
) -> Any:
    """The schema is the launcher's signature, with each NamedTuple spread out. `results` only allocates them."""
    name, hints = launcher.__name__, typing.get_type_hints(launcher)
    returned = typing.get_args(hints.pop("return"))
    groups = [(kind if hasattr(kind, "_fields") else None, field, kind) for field, kind in hints.items()]
    fields = [typing.get_type_hints(group) if group else {field: kind} for group, field, kind in groups]
    starts = itertools.accumulate(map(len, fields), initial=0)
    cuts = [(group, *cut) for (group, _, _), cut in zip(groups, itertools.pairwise(starts), strict=True)]

    def run(*args: Any) -> Any:
        return launcher(*[group._make(args[start:end]) if group else args[start] for group, start, end in cuts])

    def fake(*args: Any) -> Any:
        if is_recording() and args[0].is_meta:
            return run(*args)
        return results and results(*args)

    arguments = [
        f"{_SCHEMA_TYPES[kind].replace('Tensor', f'Tensor({field}!)' if field in writes else 'Tensor')} {field}"
        for group in fields
        for field, kind in group.items()
    ]
    schema = f"{name}({', '.join(arguments)}) -> ({', '.join('Tensor' for _ in returned)})"
    _LIBRARY.define(schema, tags=(torch.Tag.pt2_compliant_tag,))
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
