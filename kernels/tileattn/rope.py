"""A rotary embedding for `decode_step` to apply."""

from typing import NamedTuple

from torch import Tensor

from tileattn.checks import COMPUTE, INDEX, check_flag, check_tensor


class Rope(NamedTuple):
    """cos and sin are (positions, pairs). The first 2 * pairs channels turn, and the rest pass through.

    A pair is channels (i, i + pairs), or (2i, 2i + 1) if `interleaved`. `positions` is (batch, q_len), and by default
    a token's place in its sequence.
    """

    cos: Tensor
    sin: Tensor
    interleaved: bool = False
    positions: Tensor | None = None


def check_rope(rope: Rope, q: Tensor) -> None:
    if not isinstance(rope, Rope):
        raise TypeError(f"rope must be a Rope or None, got {type(rope).__name__}")
    check_tensor("rope.cos", rope.cos, COMPUTE, q.device, positions=None, pairs=None)
    positions, pairs = rope.cos.shape
    check_tensor("rope.sin", rope.sin, COMPUTE, q.device, positions=positions, pairs=pairs)
    if not positions or not 1 <= pairs <= q.shape[-1] // 2:
        raise ValueError(
            f"rope.cos must have a row for each position and from 1 to {q.shape[-1] // 2} columns, one for each pair "
            f"of channels, got shape {tuple(rope.cos.shape)}"
        )
    check_flag("rope.interleaved", rope.interleaved)
    if rope.positions is not None:
        check_tensor("rope.positions", rope.positions, INDEX, q.device, batch=q.shape[0], q_len=q.shape[1])
