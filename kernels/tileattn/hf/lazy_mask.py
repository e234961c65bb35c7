"""The tensor that carries a Mask through a model."""

import sys
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from tileattn.hf.mask import Mask
from tileattn.hf.refusal import refuse

# Checkpointing, FSDP and device maps do these to a layer's arguments, and they leave a mask as it is.
CARRYING = torch.ops.aten.detach.default, torch.ops.aten.alias.default, torch.ops.aten._to_copy.default


class LazyMask(Tensor):
    """Eager attention's additive mask, whose values are made only if the model computes with them.

    From then on they may have changed, so attention takes the values in place of the description.
    """

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    description: Mask
    make_matrix: Callable[[torch.device], Tensor]
    config: Any
    made: Tensor | None
    whole: "LazyMask | None"  # the mask whose last rows this one is a view of

    @staticmethod
    def __new__(
        cls: type["LazyMask"],
        description: Mask,
        make_matrix: Callable[[torch.device], Tensor],
        config: Any,
        shape: tuple[int, ...],
        dtype: torch.dtype,
        device: torch.device,
    ) -> "LazyMask":
        self = Tensor._make_wrapper_subclass(cls, shape, dtype=dtype, device=device)
        self.description, self.make_matrix, self.config, self.made = description, make_matrix, config, None
        self.whole = None
        return self

    @property
    def is_made(self) -> bool:
        return self.made is not None or (self.whole is not None and self.whole.is_made)

    def make(self) -> Tensor:
        if self.made is None and self.whole is not None:
            self.made = self.whole.make()[:, :, -self.shape[2] :]
        if self.made is None:
            refuse_own_attention(self.config)
            hidden = torch.full(self.shape, torch.finfo(self.dtype).min, dtype=self.dtype, device=self.device)
            self.made = hidden.masked_fill_(self.make_matrix(self.device), 0)
        return self.made

    def last_rows(self, count: int) -> "LazyMask":
        """Return a view of the last queries' rows. Layers that share K and V may compute no others."""
        mask, whole = self.description, self.make_matrix
        description = mask if count == mask.q_len else replace(mask, q_len=count, whole=mask.whole or mask)
        shape = *self.shape[:2], count, self.shape[3]
        view = LazyMask(
            description, lambda device: whole(device)[:, :, -count:], self.config, shape, self.dtype, self.device
        )
        view.whole = self
        return view

    def __repr__(self) -> str:  # type: ignore[override]
        return f"LazyMask({self.description if self.made is None else self.made})"

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs = kwargs or {}
        if func in CARRYING and not (mask := args[0]).is_made:
            dtype, device = kwargs.get("dtype") or mask.dtype, kwargs.get("device") or mask.device
            if dtype.is_floating_point:
                return LazyMask(mask.description, mask.make_matrix, mask.config, mask.shape, dtype, device)
        if func is torch.ops.aten.slice.Tensor and not (mask := args[0]).is_made and len(args) == 4:
            axis, size = args[1], mask.shape[args[1]]
            kept = range(size)[args[2] : args[3]]
            if len(kept) == size:
                return mask.last_rows(mask.shape[2])
            if axis == 2 and kept and kept.stop == size and mask.description.pattern is None:
                return mask.last_rows(len(kept))
        args, kwargs = tree_map_only(LazyMask, LazyMask.make, (args, kwargs))
        return func(*args, **kwargs)


def refuse_own_attention(config: Any) -> None:
    """Refuse a config if the code beside it never looks an attention function up, so that ours would not run."""
    code = sys.modules.get(type(config).__module__.replace(".configuration_", ".modeling_"))
    if code is not None and ".modeling_" in code.__name__ and not hasattr(code, "ALL_ATTENTION_FUNCTIONS"):
        refuse("a model that computes attention in its own code")
