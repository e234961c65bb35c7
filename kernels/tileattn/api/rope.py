"""A rotary embedding for `decode_step` to apply."""

from typing import NamedTuple

from torch import Tensor

from tileattn.api.checks import COMPUTE, INDEX, check_tensor
from tileattn.api.numbers import as_flag, as_size


class Rope(NamedTuple):
    """A rotary position embedding. It rotates 2 * pairs channels of q and k, and the rest pass through.

    Attributes:
        cos: (positions, pairs), the cosine of each pair's angle at each position, in fp16, bf16 or fp32.
        sin: (positions, pairs), the sines.
        interleaved: Whether pair i is channels (2i, 2i + 1), as in GPT-J, or (i, i + pairs), as in Llama.
        positions: (batch, q_len), int32 or int64: each new token's row of `cos` and `sin`. None means its position in
            its sequence.
        offset: The first channel that rotates, from which the pairs are counted. In a latent cache it is `v_dim`.
    """

    cos: Tensor
    sin: Tensor
    interleaved: bool = False
    positions: Tensor | None = None
    offset: int = 0


def checked_rope(rope: Rope, q: Tensor) -> Rope:
    if not isinstance(rope, Rope):
        raise TypeError(f"rope must be a Rope or None, got {type(rope).__name__}")
    check_tensor("rope.cos", rope.cos, COMPUTE, q.device, positions=None, pairs=None)
    positions, pairs = rope.cos.shape
    check_tensor("rope.sin", rope.sin, COMPUTE, q.device, positions=positions, pairs=pairs)
    offset = as_size("rope.offset", rope.offset, 0, q.shape[-1] - 2)
    most = (q.shape[-1] - offset) // 2
    if not positions or not 1 <= pairs <= most:
        raise ValueError(
            f"rope.cos must have a row for each position and from 1 to {most} columns, one for each pair "
            f"of channels, got shape {tuple(rope.cos.shape)}"
        )
    if rope.positions is not None:
        check_tensor("rope.positions", rope.positions, INDEX, q.device, batch=q.shape[0], q_len=q.shape[1])
    return Rope(rope.cos, rope.sin, as_flag("rope.interleaved", rope.interleaved), rope.positions, offset)
