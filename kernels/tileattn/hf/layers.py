"""The layers of a PagedCache, as transformers sees them."""

from typing import Any

import torch
from torch import Tensor
from transformers.cache_utils import CacheLayerMixin

from tileattn.hf.latent import hand_over
from tileattn.hf.mask import Mask
from tileattn.hf.pending import PendingTokens, StoredKeys
from tileattn.hf.refusal import TensorStandIn


class Unreadable(TensorStandIn):
    misuse = "reading the keys or values of a PagedCache as tensors"


class PagedLayer(CacheLayerMixin):
    """A layer of a cache that grows."""

    is_sliding = False  # Its masks cover every position, with those that have left a window.
    is_croppable = True
    supports_early_init = False

    def __init__(self, store: Any, index: int) -> None:
        super().__init__()
        self.store, self.index = store, index
        self.keys = self.values = Unreadable()

    def lazy_initialization(self, key_states: Tensor, value_states: Tensor) -> None:
        """Do nothing. Pages are allocated when the first keys are stored, since those keys set the K offset."""

    def update(self, key_states: Tensor, value_states: Tensor, *args: Any, **kwargs: Any) -> tuple[Any, Any]:
        batch, kv_heads, q_len, dim = key_states.shape
        shape = batch, kv_heads, self.k_len(q_len), dim
        if kv_heads == 1 and (dim, value_states.shape[3]) == self.store.settings.latent_dims:
            hand_over(PendingTokens(self, torch.cat([key_states, value_states], 3), key_states, shape, is_latent=True))
            return key_states, value_states
        new = PendingTokens(self, key_states, value_states, shape)
        return new, new

    def append(self, k: Tensor, v: Tensor | None, mask: Mask) -> StoredKeys:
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

    def append(self, k: Tensor, v: Tensor | None, mask: Mask) -> StoredKeys:
        return self.store.append(k, v, mask)

    def k_len(self, q_len: int) -> int:
        return self.store.capacity

    def get_seq_length(self) -> Any:
        return self.store.length()

    def get_mask_sizes(self, query_length: int) -> tuple[int, int]:
        return self.store.capacity, 0

    def get_max_length(self) -> int:
        return self.store.capacity
