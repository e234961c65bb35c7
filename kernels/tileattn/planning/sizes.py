"""Sizes that follow from a Problem: what a kernel is compiled for, its grid, and how much work to expect."""

import math

from tileattn.device.common.spec import Channels, Spec
from tileattn.formats import CacheFormat
from tileattn.problem import KVLayout, Problem
from tileattn.runtime.gpu import Gpu

L2_SHARE = 0.6  # the part of L2 that can be counted on to keep K and V
MIN_PIECE = 64  # channels: a narrower tile's rows do not fill the 128 bytes of a swizzle
MIN_SCALE_ONLY = 2.0**-100  # the softmax divides by the scale


def cdiv(a: int, b: int) -> int:
    return -(-a // b)


def power_of_two(n: int) -> int:
    """Return the smallest power of two ≥ n."""
    return 1 << max(n - 1, 0).bit_length()


def spec_of(problem: Problem, gpu: Gpu, block_m: int, block_n: int, decodes: bool = False) -> Spec:
    kv = problem.kv
    k, v = channels_of(kv, problem.align, gpu)
    return Spec(
        kv_heads=kv.kv_heads,
        group=problem.group,
        k=k,
        v=v,
        block_m=block_m,
        block_n=block_n,
        fp32=problem.fp32,
        packed=problem.packed,
        early_queries=problem.early_queries,
        more_keys=problem.more_keys,
        keys_first=keys_first(problem, gpu, block_m, decodes),
        rotate=kv.rotate,
        page_size=static_page_size(kv),
        latent=kv.latent,
        sparse=problem.sparse,
        k_split=k_split(kv),
        has_left_window=problem.left_window is not None,
        has_right_window=problem.causal or problem.right_window is not None,
        has_softcap=problem.softcap > 0,
        has_bias=problem.has_bias,
        has_mask_tensor=problem.has_mask and not problem.has_tile_mod,
        has_tile_mod=problem.has_tile_mod,
        has_tree=problem.has_tree,
        has_mask_mod=problem.has_mask_mod,
        has_score_mod=problem.has_score_mod,
        in_key_order=problem.chunk_invariant,
        scale_only=is_scale_only(problem) and not kv.quantised,
    )


def uses_wgmma(problem: Problem, gpu: Gpu, block_m: int) -> bool:
    """Whether a plain kernel's products read their operands straight from shared memory."""
    return gpu.arch == 90 and not problem.fp32 and block_m >= 64


def keys_first(problem: Problem, gpu: Gpu, block_m: int, decodes: bool) -> bool:
    """Above 256 channels Triton lays a tile's warps side by side, and with q·kᵀ there are too few keys for them all.

    With k·qᵀ each warp has rows of its own, and none repeats another's work. wgmma repeats none either way, and is
    the faster with q·kᵀ, but there it spills in the decode kernel, and on a latent or a quantised cache.
    """
    kv = problem.kv
    if max(kv.qk_dim, kv.v_dim) <= 256 or block_m < 32 or problem.fp32 or problem.backward:
        return False
    return decodes or kv.latent or kv.quantised or not uses_wgmma(problem, gpu, block_m)


def is_scale_only(problem: Problem) -> bool:
    """Whether the options do no more than multiply q·k by a positive number."""
    has_hook = problem.softcap or problem.has_alibi or problem.has_bias or problem.has_score_mod
    return problem.scale >= MIN_SCALE_ONLY and not has_hook


def channels_of(kv: KVLayout, align: int, gpu: Gpu) -> tuple[Channels, Channels]:
    """Return those of q and k, and those of v and the output."""

    def channels(dim: int, stored: CacheFormat, token_scales: bool) -> Channels:
        row = Channels(dim=dim, block_d=dim, align=align, codec=stored.codec_for(gpu.arch), token_scales=token_scales)
        return row.piece(0, dim)

    return channels(kv.qk_dim, kv.k_format, kv.k_token_scales), channels(kv.v_dim, kv.v_format, kv.v_token_scales)


def k_split(kv: KVLayout) -> int:
    """Return where q and k are cut in two: after a latent key's values, or where that saves padding. Or return 0."""
    if kv.latent:
        return kv.v_dim % kv.qk_dim
    first = power_of_two(kv.qk_dim) // 2
    return first if max(power_of_two(kv.qk_dim - first), MIN_PIECE) < first else 0


def static_page_size(kv: KVLayout) -> int:
    """Only a power of two is worth a compilation of its own. A contiguous cache has pages of any length.

    After left padding a tile may straddle two pages, as it may with any other size.
    """
    return kv.page_size if kv.page_size == power_of_two(kv.page_size) and not kv.left_padded else 0


def expected_rows(problem: Problem, least: int = 1, most: float = math.inf) -> int:
    """Return the query rows per KV head of the longest sequence, as a power of two from `least` to `most`."""
    if problem.part == "short":
        most = min(most, power_of_two(problem.max_decode_q_len * problem.group))
    return problem.max_seqlen_q.rounded(problem.group, least, most)


def expected_keys(problem: Problem) -> int:
    """Return the keys of the longest sequence, or a bound within a factor of two if only a hint tells."""
    return min(problem.max_seqlen_k.rounded(), problem.k_size) if problem.paged or problem.packed else problem.k_size


def grid_size(problem: Problem, rows: int, block_m: int) -> int:
    """Return the programs that scheduler.py expects, for this many rows along the token axis."""
    tiles = cdiv(rows, block_m)
    return problem.kv.kv_heads * (tiles + problem.batch + 1 if problem.packed else tiles * problem.batch)


def l2_section(problem: Problem, gpu: Gpu, tokens: int) -> int:
    """Return how many streams of this many tokens fit in L2 together."""
    stream_bytes = max(tokens, 1) * token_bytes(problem.kv)
    return max(1, min(int(L2_SHARE * gpu.l2_bytes) // stream_bytes, problem.streams))


def token_bytes(kv: KVLayout) -> int:
    """Return the size of one head's key and value."""
    return kv.k_format.row_bytes(kv.qk_dim) + (0 if kv.latent else kv.v_format.row_bytes(kv.v_dim))
