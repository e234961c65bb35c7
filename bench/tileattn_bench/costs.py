"""The minimum memory traffic and FLOPs of attention. The benchmark and the planner share these formulas."""

from collections.abc import Sequence
from typing import NamedTuple

FP32_BYTES = 4  # scales and LSEs
INDEX_BYTES = 4  # block tables, lengths and slots
NO_WINDOW = (-1, -1)


class Cost(NamedTuple):
    bytes: int
    flops: int

    @property
    def intensity(self) -> float:
        """The arithmetic intensity, in FLOPs per byte."""
        return self.flops / self.bytes


class Heads(NamedTuple):
    """What one token costs in all the heads of a layer."""

    query_heads: int
    qk_dim: int
    v_dim: int
    itemsize: int  # of q and the output
    key_bytes: int  # K and V as they are stored, with their per-token scales

    @property
    def query_bytes(self) -> int:
        """The size of q and the output."""
        return self.query_heads * (self.qk_dim + self.v_dim) * self.itemsize

    def pair_flops(self, backward: bool = False) -> int:
        """Return the FLOPs of one query-key pair. Backward has the scores, dq and dk, and then dP and dv."""
        return 2 * self.query_heads * (3 * self.qk_dim + 2 * self.v_dim if backward else self.qk_dim + self.v_dim)


def kv_bytes(tokens: int, kv_heads: int, dim: int, itemsize: int) -> int:
    """Return the size of one layer's K and V, if they are alike."""
    return 2 * tokens * kv_heads * dim * itemsize


def row_bytes(dim: int, bits: int, token_scale: bool) -> int:
    """Return the size of one head's key or value as a cache stores it, with its own scale if it has one."""
    return dim * bits // 8 + token_scale * FP32_BYTES


def pages(tokens: int, page_size: int) -> int:
    return -(-tokens // page_size)


def score_bytes(batch: int, q_len: int, k_len: int, heads: int, itemsize: int) -> int:
    """Return the size of the score matrix. Naive attention holds about two at its peak: scores and probabilities."""
    return batch * heads * q_len * k_len * itemsize


def output_bytes(batch: int, q_len: int, heads: int, dim: int, itemsize: int, *, lse: bool = True) -> int:
    """Return the size of the output and the LSE, which is all that flash attention must allocate."""
    return batch * q_len * heads * (dim * itemsize + lse * FP32_BYTES)


def visible_pairs(q_len: int, k_len: int, *, causal: bool, window: tuple[int, int] = NO_WINDOW) -> int:
    """Count the unmasked query-key pairs. The mask is aligned bottom right."""

    def up_to(reach: int) -> int:
        # Count the pairs whose key is at most `reach` positions after its query. If the keys did not end at k_len, the
        # last query would have k_len + reach of them.
        def ramp(n: int) -> int:
            return max(n, 0) * (n + 1) // 2

        last = k_len + reach
        return ramp(last) - ramp(last - q_len) - ramp(reach) + ramp(reach - q_len)

    left, right = window[0], 0 if causal else window[1]
    return (q_len * k_len if right < 0 else up_to(right)) - (0 if left < 0 else up_to(-left - 1))


def visible_keys(q_len: int, k_len: int, window: tuple[int, int] = NO_WINDOW) -> int:
    """Count the keys that at least one query sees."""
    return k_len if window[0] < 0 else min(k_len, q_len + window[0])


def prefill_cost(
    batch: int, q_len: int, k_len: int, heads: Heads, *, causal: bool, window: tuple[int, int] = NO_WINDOW
) -> Cost:
    """Count one read of q, k and v, one write of the output, and two matmuls over the unmasked pairs."""
    traffic = q_len * heads.query_bytes + visible_keys(q_len, k_len, window) * heads.key_bytes
    return Cost(batch * traffic, batch * visible_pairs(q_len, k_len, causal=causal, window=window) * heads.pair_flops())


def backward_cost(
    batch: int, q_len: int, k_len: int, heads: Heads, *, causal: bool, window: tuple[int, int] = NO_WINDOW
) -> Cost:
    """Count the forward pass's tensors, their gradients and the LSE, and five matmuls over the unmasked pairs."""
    forward = prefill_cost(batch, q_len, k_len, heads, causal=causal, window=window)
    flops = forward.flops // heads.pair_flops() * heads.pair_flops(backward=True)
    return Cost(2 * forward.bytes + batch * q_len * heads.query_heads * FP32_BYTES, flops)


def decode_cost(
    seq_lens: Sequence[int], q_len: int, heads: Heads, *, page_size: int, window: tuple[int, int] = NO_WINDOW
) -> Cost:
    """Count reading q, the lengths and the visible cache with its scales and block table, and writing the output."""
    traffic, pairs = len(seq_lens) * q_len * heads.query_bytes, 0
    for length in seq_lens:
        keys = visible_keys(q_len, length, window)
        traffic += keys * heads.key_bytes + INDEX_BYTES * (1 + pages(length, page_size) - (length - keys) // page_size)
        pairs += visible_pairs(q_len, length, causal=True, window=window)
    return Cost(traffic, pairs * heads.pair_flops())


def sparse_cost(seq_lens: Sequence[int], q_len: int, top_k: int, heads: Heads, *, keys: int) -> Cost:
    """Count reading q, the slots and the `keys` different keys that they name, and writing the output."""
    pairs = sum(visible_pairs(q_len, length, causal=True, window=(top_k - 1, 0)) for length in seq_lens)
    traffic = len(seq_lens) * q_len * (heads.query_bytes + top_k * INDEX_BYTES) + keys * heads.key_bytes
    return Cost(traffic, pairs * heads.pair_flops())


def floor_seconds(cost: Cost, bandwidth: float, tflops: float | None = None) -> float:
    """Return the roofline's lower bound on the time, for a peak `bandwidth` in bytes per second and peak `tflops`."""
    return max(cost.bytes / bandwidth, cost.flops / (tflops * 1e12) if tflops else 0.0)
