"""The layers of a PagedCache, as transformers sees them, and what they hand to the attention call."""

from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor
from transformers.cache_utils import CacheLayerMixin

from tileattn.hf.mask import Mask
from tileattn.hf.refusal import TensorStandIn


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
    stored: StoredKeys | None = None

    def to(self, device: torch.device, non_blocking: bool = False) -> "PendingTokens":
        """A layer that shares these keys asks for them on its own device. Its queries come to them instead."""
        return self

    def store_and_attend(self, q: Tensor, mask: Mask, options: dict[str, Any]) -> Tensor:
        """q is (batch, q_len, heads, dim), and `options` holds arguments of `attention`."""
        device, dtype = self.value.device, self.layer.store.settings.compute_dtype(self.value.dtype)
        if self.stored is None:
            k, v = (x.detach().transpose(1, 2).to(dtype) for x in (self.key, self.value))
            self.stored = self.layer.append(k, v, mask)
        options = dict(options)
        bias = options.pop("bias", None)
        return self.stored.attend(q.to(device, dtype), mask, bias, options).to(q.device, self.value.dtype)


class PagedLayer(CacheLayerMixin):
    """A layer of a cache that grows."""

    is_sliding = False  # Its masks cover every position, with those that have left a window.
    is_croppable = True
    supports_early_init = False

    def __init__(self, store: Any, index: int) -> None:
        super().__init__()
        self.store, self.index = store, index

    def lazy_initialization(self, key_states: Tensor, value_states: Tensor) -> None:
        """Do nothing. Pages are allocated when the first keys are stored, since those keys set the K offset."""

    def update(self, key_states: Tensor, value_states: Tensor, *args: Any, **kwargs: Any) -> tuple[Any, Any]:
        batch, kv_heads, q_len, dim = key_states.shape
        new = PendingTokens(self, key_states, value_states, (batch, kv_heads, self.k_len(q_len), dim))
        return new, new

    def append(self, k: Tensor, v: Tensor, mask: Mask) -> StoredKeys:
        return self.store.append(self.index, k, v, mask)

    def k_len(self, q_len: int) -> int:
        stored, begun = self.store.positions_stored[self.index], self.store.is_token.shape[1]
        return begun if stored < begun else stored + q_len

    def get_seq_length(self) -> int:
        return self.store.positions_stored[self.index]

    def get_mask_sizes(self, query_length: int) -> tuple[int, int]:
        return self.get_seq_length() + query_length, 0

    def get_max_length(self) -> int:
        return -1

    def activate_past_recording(self, **unused: Any) -> None:
        """transformers calls this before it stores tokens that it may crop, and may clear `record_past` after."""
        self.record_past = True

    @property
    def record_past(self) -> bool:
        return self.store.record_past

    @record_past.setter
    def record_past(self, value: bool) -> None:
        self.store.record_past = value


class FixedLayer(PagedLayer):
    """A layer of a cache with a fixed capacity. Its masks cover that capacity, so their shape never changes."""

    is_compileable = True

    def append(self, k: Tensor, v: Tensor, mask: Mask) -> StoredKeys:
        return self.store.append(k, v, mask)

    def k_len(self, q_len: int) -> int:
        return self.store.capacity

    def get_seq_length(self) -> Any:
        return self.store.length()

    def get_mask_sizes(self, query_length: int) -> tuple[int, int]:
        return self.store.capacity, 0

    def get_max_length(self) -> int:
        return self.store.capacity
