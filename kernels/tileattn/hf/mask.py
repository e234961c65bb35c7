"""An attention mask in the kernels' terms."""

from dataclasses import dataclass, field, replace
from functools import cached_property, reduce

import torch
from torch import Tensor

from tileattn import TileMask
from tileattn.api.numbers import NO_WINDOW
from tileattn.api.pool import upload
from tileattn.hf.unpadding import Unpadding


@dataclass(eq=False)
class Mask:
    """A query sees a key if every field lets it.

    It is made once per forward pass, so the layers share the unpadding and the summary, and wait for the GPU only once.
    """

    batch: int
    q_len: int
    k_len: int  # without the keys that a static cache has yet to write
    device: torch.device
    causal: bool = False
    window: tuple[int, int] = NO_WINDOW
    keys: Tensor | None = None  # (batch, k_len) on the host, false for padding; None if nothing is padded
    starts: Tensor | None = None  # (batch, k_len) on the host, true where a document or a chunk starts
    chunk: int = 0  # the chunks' size, if `starts` has nothing but chunks
    pattern: Tensor | None = None  # bool with four axes, for what the fields above cannot say
    averaged: Tensor | None = None  # like `pattern` with one key: the queries whose output is the mean of all values
    takes_positions: bool = True  # whether a layer's position_ids may divide it into documents
    came_with_padding: bool = False  # whether there was a 2-d mask, even one of all ones
    whole: "Mask | None" = None  # the mask of all the pass's queries, if this one has only the last of them
    summaries: dict[torch.device, TileMask] = field(default_factory=dict, init=False)
    packing: "tuple[Tensor, Mask | None] | None" = field(default=None, init=False)  # kept by `with_documents`

    @property
    def is_band(self) -> bool:
        """Whether `causal` and `window` say it all."""
        return self.keys is None and self.starts is None and self.pattern is None

    @property
    def is_aligned(self) -> bool:
        """Whether the queries are known to be the last keys. In cross-attention they are not."""
        return self.causal or self.window != NO_WINDOW or self.starts is not None

    @cached_property
    def is_token(self) -> Tensor:
        return torch.ones(self.batch, self.k_len, dtype=torch.bool) if self.keys is None else self.keys

    @cached_property
    def shown_keys(self) -> Tensor:
        """`is_token` on the device."""
        return upload(self.is_token, self.device).bool()

    @cached_property
    def documents(self) -> Tensor:
        """(batch, k_len) on the device: the number of each key's document within its row."""
        assert self.starts is not None
        return upload(self.starts.cumsum(1), self.device)

    @cached_property
    def unpaddings(self) -> tuple[Unpadding, Unpadding]:
        """The unpadding of the queries, and that of the keys. Each document is a sequence."""
        keys, past = self.is_token, self.k_len - self.q_len
        queries = keys[:, past:] if self.is_aligned else keys.new_ones(self.batch, self.q_len)
        if self.starts is None:
            return Unpadding.of(queries, self.device), Unpadding.of(keys, self.device)
        sequence = self.starts.index_fill(1, torch.tensor(0), True).flatten().cumsum(0).view_as(keys) - 1
        k_lens = sequence[keys].bincount(minlength=1)
        q_lens = sequence[:, past:][queries].bincount(minlength=len(k_lens))
        return Unpadding.of(queries, self.device, q_lens), Unpadding.of(keys, self.device, k_lens)

    @property
    def matrix(self) -> Tensor:
        """All but `causal` and `window` as one bool tensor with four axes, for a mask that is not a band."""
        if self.pattern is not None and self.keys is None and self.starts is None:
            return self.pattern  # Dynamo cannot trace a cached_property.
        return self._combined

    @cached_property
    def _combined(self) -> Tensor:
        parts = [] if self.pattern is None else [self.pattern]
        if self.keys is not None:
            parts.append(self.shown_keys[:, None, None])
        if self.starts is not None:
            parts.append(self.documents[:, None, -self.q_len :, None] == self.documents[:, None, None])
        return reduce(torch.logical_and, parts)

    def tiles(self, device: torch.device) -> TileMask | None:
        """Return `matrix` with its summary. A model's layers may lie on several devices."""
        if not self.is_band and device not in self.summaries:
            self.summaries[device] = TileMask(self.matrix.to(device))
        return self.summaries.get(device)

    def narrowed(self, pattern: Tensor) -> "Mask":
        """Return a mask that also hides what `pattern` hides."""
        return replace(self, pattern=pattern if self.pattern is None else self.pattern & pattern)
