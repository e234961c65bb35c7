"""Which keys each query of a sparse case attends to."""

import torch
from torch import Tensor

SCATTER = 2_654_435_761  # a prime above any length, so multiplying by it permutes the numbers below that length


def chosen_positions(length: int, queries: int, top_k: int, device: torch.device) -> Tensor:
    """Return (queries, top_k): each query's own position, then others before it, and -1 once there are no more.

    The queries take turns through the context, so that together they name min(length, queries * top_k) keys.
    """
    context = length - queries
    query, turn = torch.arange(queries, device=device)[:, None], torch.arange(top_k - 1, device=device)
    own = context + query
    rank = (query * (top_k - 1) + turn) % own.clamp(min=1)
    in_context = rank * SCATTER % max(context, 1)
    among_queries = context + (rank - context) * SCATTER % query.clamp(min=1)
    others = torch.where(rank < context, in_context, among_queries).masked_fill(turn >= own, -1)
    return torch.cat([own, others], 1)


def chosen_mask(length: int, queries: int, top_k: int, device: torch.device) -> Tensor:
    """Return the same as (queries, length) in bool."""
    mask = torch.zeros(queries, length + 1, dtype=torch.bool, device=device)  # The last column takes the padding.
    mask[torch.arange(queries, device=device)[:, None], chosen_positions(length, queries, top_k, device)] = True
    return mask[:, :length]
