"""What a layer of a PagedCache hands to the attention call."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Protocol

import torch
from torch import Tensor

from tileattn.hf.mask import Mask
from tileattn.hf.refusal import TensorStandIn

if TYPE_CHECKING:
    from tileattn.hf.layers import PagedLayer


class StoredKeys(Protocol):
    def attend(self, q: Tensor, mask: Mask, bias: Tensor | None, options: dict[str, Any]) -> Tensor: ...


@dataclass
class PendingTokens(TensorStandIn):
    """What a layer's `update` returns in place of the keys and the values.

    Storing the tokens is deferred to the attention call, because only that call knows which of them are padding. Layers
    that share K and V are handed the same object, and find the tokens stored.
    """

    misuse = 'a PagedCache without attn_implementation="tileattn", or in a model that works on its cached K and V'

    layer: "PagedLayer"
    key: Tensor  # (batch, kv_heads, new positions, dim)
    value: Tensor
    shape: tuple[int, ...]  # that of all the layer's keys, with padding and with these
    is_latent: bool = False  # If so, `value` is the first channels of `key`.
    stored: StoredKeys | None = None

    def to(self, device: torch.device, non_blocking: bool = False) -> "PendingTokens":
        """A layer that shares these keys asks for them on its own device. Its queries come to them instead."""
        return self

    def store(self, mask: Mask) -> StoredKeys:
        if self.stored is None:
            k, v = (x.detach().transpose(1, 2).to(self._compute_dtype()) for x in (self.key, self.value))
            self.stored = self.layer.append(k, None if self.is_latent else v, mask)
        return self.stored

    def store_and_attend(self, q: Tensor, mask: Mask, options: dict[str, Any]) -> Tensor:
        """q is (batch, q_len, heads, dim), and `options` holds arguments of `attention`."""
        options = dict(options)
        bias = options.pop("bias", None)
        out = self.store(mask).attend(q.to(self.value.device, self._compute_dtype()), mask, bias, options)
        return out.to(q.device, self.value.dtype)

    def _compute_dtype(self) -> torch.dtype:
        return self.layer.store.settings.compute_dtype(self.value.dtype)
