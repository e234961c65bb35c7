"""Turns the rule that a model gives for its mask, a function of (batch, head, query, key), into a Mask.

The rule is only ever called. A few calls suggest a form that the kernels have an option for, and the suggestion is
checked against the rule. Any other rule becomes a matrix.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import masking_utils

from tileattn.hf.lazy_mask import LazyMask, refuse_own_attention
from tileattn.hf.mask import Mask

PAIRS_AT_ONCE = 2**24  # of a query and a key, which bounds the memory that checking a rule takes
CROSS_ATTENDING = "is_encoder_decoder", "is_decoder", "add_cross_attention"
# BLT pools the outputs of padding into those of tokens, so they must be eager attention's.
READS_PADDING = "blt", "blt_local_encoder"


def describe_mask(**arguments: Any) -> Tensor:
    """Build a mask, as transformers' AttentionMaskInterface asks. The arguments are those of its `eager_mask`."""
    if not stays_on_device(**arguments):
        return lazy_mask(**arguments)
    if not torch.compiler.is_compiling():
        refuse_own_attention(arguments.get("config"))
    return masking_utils.eager_mask(**arguments | {"allow_is_bidirectional_skip": False})


def stays_on_device(
    *,
    q_length: int,
    kv_length: int,
    q_offset: int | Tensor = 0,
    mask_function: Callable[..., Tensor] = masking_utils.causal_mask_function,
    attention_mask: Tensor | None = None,
    local_size: int | None = None,
    allow_is_causal_skip: bool = False,
    **unused: Any,
) -> bool:
    """Whether this is a decode step that may be compiled or captured. Its mask is then eager attention's one row."""
    if q_length != 1:
        return False
    static_cache = isinstance(q_offset, Tensor)
    static_window = not allow_is_causal_skip and kv_length <= (local_size or 0)  # which counts on the host
    cross_attention = attention_mask is not None and mask_function is masking_utils.bidirectional_mask_function
    return torch.compiler.is_compiling() or static_cache or static_window or cross_attention


@torch.compiler.disable
def lazy_mask(
    *,
    batch_size: int,
    q_length: int,
    kv_length: int,
    q_offset: int | Tensor = 0,
    kv_offset: int = 0,
    mask_function: Callable[..., Tensor] = masking_utils.causal_mask_function,
    attention_mask: Tensor | None = None,
    local_size: int | None = None,
    allow_is_causal_skip: bool = False,
    allow_is_bidirectional_skip: bool = False,
    use_vmap: bool = False,
    dtype: torch.dtype = torch.float32,
    device: torch.device | str = "cpu",
    config: Any = None,
    **unused: Any,
) -> LazyMask:
    rule = Rule(mask_function, batch_size, q_length, kv_length, int(q_offset), kv_offset, use_vmap)
    mask = Mask(batch_size, q_length, kv_length, torch.device(device), came_with_padding=attention_mask is not None)
    if attention_mask is not None:
        mask.keys = masking_utils.prepare_padding_mask(attention_mask, kv_length, kv_offset)
        mask.keys = mask.keys[:, kv_offset : kv_offset + kv_length].to("cpu", torch.bool, copy=True)
        mask.keys = mask.keys.expand(batch_size, -1)

    # transformers allows the skip only if it has laid nothing over a full mask, a window or chunks.
    plain = allow_is_causal_skip or allow_is_bidirectional_skip
    chunked = local_size is not None and local_size == getattr(config, "attention_chunk_size", None)
    mask = rule.cheap_form(mask, local_size, plain, chunked) or replace(mask, pattern=rule.matrix(mask.device))
    if mask.causal and attention_mask is not None and attention_mask.shape[1] < kv_offset + mask.k_len:
        raise ValueError(
            f"attention_mask must cover the cached tokens and the new ones, {kv_offset + mask.k_len} in all, "
            f"got {attention_mask.shape[1]}"
        )
    if mask.keys is not None and mask.keys.all():
        mask.keys = None
    # A full mask in such a model may be for cross-attention, where the queries' positions say nothing of the keys.
    mask.takes_positions = mask.is_aligned or not any(getattr(config, name, False) for name in CROSS_ATTENDING)
    # A custom rule needs vmap, which cannot run inside the operator that asks for the values.
    values = partial(rule.matrix, padding=attention_mask) if mask.pattern is None else mask.matrix.to
    lazy = LazyMask(mask, values, config, (batch_size, 1, q_length, kv_length), dtype, mask.device)
    if mask.keys is not None and getattr(config, "model_type", None) in READS_PADDING:
        lazy.make()
    return lazy


class Rule(NamedTuple):
    function: Callable[..., Tensor]
    batch: int
    q_len: int
    k_len: int
    q_offset: int  # the position of the first query
    k_offset: int
    custom: bool  # whether it has a function of the model's own, which may not broadcast

    def matrix(self, device: torch.device, rows: range | None = None, padding: Tensor | None = None) -> Tensor:
        """Return bool (batch, 1, rows, k_len), by default for every query."""
        rows = rows or range(self.q_len)
        return masking_utils.sdpa_mask(
            self.batch, len(rows), self.k_len, self.q_offset + rows.start, self.k_offset, self.function,
            None if padding is None else padding.to(device), allow_is_causal_skip=False, use_vmap=self.custom,
            device=device,
        )  # fmt: skip

    def cheap_form(self, padding: Mask, size: int | None, plain: bool, chunked: bool) -> Mask | None:
        """Return `padding` with this rule added, if `causal`, `window` and `starts` can say it."""
        if self.function is masking_utils.bidirectional_mask_function:
            return padding
        written = self.q_offset + self.q_len - self.k_offset
        if self.custom or not 0 < self.q_len <= written <= self.k_len:
            return None
        mask = replace(padding, k_len=written, keys=None if padding.keys is None else padding.keys[:, :written])
        if self.function is masking_utils.causal_mask_function:
            return replace(mask, causal=True)

        # A plain window holds no tensor, so it runs on the host and nothing waits for the GPU.
        device = torch.device("cpu") if plain and not chunked else mask.device
        sees_previous, sees_next = self._neighbours(written, device)
        mask.causal = not sees_next.any()
        if size is not None:
            mask.window = (size - 1, -1) if mask.causal else (size, size)
        if not sees_previous.all():
            mask.starts = torch.nn.functional.pad(~sees_previous, (1, 0))
            mask.chunk = size if size and plain and chunked else 0
        # A plain rule treats all of its queries alike.
        rows = range(self.q_len - 1 if plain else 0, self.q_len)
        return mask if self._agrees(mask, padding.is_token, rows, device) else None

    def _neighbours(self, keys: int, device: torch.device) -> Tensor:
        """Return (2, batch, keys - 1) on the host: whether token i + 1 sees token i, and whether i sees i + 1."""
        batch = torch.arange(self.batch, device=device)[:, None]
        left = torch.arange(keys - 1, device=device) + self.k_offset
        pairs = torch.stack([left + 1, left])[:, None]
        seen = self.function(batch, batch[:1], pairs, pairs.flip(0))
        return seen.expand(2, self.batch, -1).cpu()

    def _agrees(self, mask: Mask, is_token: Tensor, rows: range, device: torch.device) -> bool:
        """Whether the mask and the rule show each of these queries the same keys, padding aside."""
        key = torch.arange(self.k_len, device=device)
        documents = None
        if mask.starts is not None:
            documents = torch.nn.functional.pad(mask.starts, (0, self.k_len - mask.k_len)).cumsum(1).to(device)
        left, right = (self.k_len if reach < 0 else reach for reach in mask.window)
        wrong = torch.zeros_like(is_token, device=device)
        step = max(1, PAIRS_AT_ONCE // max(1, self.batch * self.k_len))
        for start in range(0, len(rows), step):
            some = rows[start : start + step]
            query = key[mask.k_len - self.q_len :][some.start : some.stop, None]
            seen = (key >= query - left) & (key <= (query + (0 if mask.causal else right)).clamp(max=mask.k_len - 1))
            if documents is not None:
                seen = seen & (documents[:, query] == documents[:, None])
            wrong |= (self.matrix(device, some)[:, 0] != seen).any(1)
        return not (wrong.cpu() & is_token).any()
