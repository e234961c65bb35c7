"""Divides a batch between the decode kernel and a prefill kernel.

The host cannot see the lengths, so it only decides whether both kernels run. The decode kernel then picks its sequences
on the device (device/triton/shares.py), and the prefill kernel skips them.
"""

import dataclasses

from tileattn.device.triton.shares import KEYS_PER_QUERY, LONG_CONTEXT, PREFILL_ROWS
from tileattn.planning.sizes import grid_size, power_of_two
from tileattn.problem import Problem
from tileattn.runtime.gpu import Gpu

MAX_ROWS = 64  # per KV head; up to here a sequence's time is that of reading its keys
FEW_ROWS = 16
DRAFT_TOKENS = 4  # of a usual step of speculative decoding


def divide(problem: Problem, gpu: Gpu, config_is_prefill: bool) -> list[Problem]:
    """Return the problem itself, or its "short" and "long" parts, which must run in that order."""
    if problem.backward or problem.chunk_invariant or not _needs_both(problem, gpu, config_is_prefill):
        return [problem]
    for_decode, for_prefill = (None, problem.config) if config_is_prefill else (problem.config, None)
    limit = _short_q_len(problem, _mixed_rows(problem))
    return [
        dataclasses.replace(problem, part="short", max_decode_q_len=limit, config=for_decode),
        dataclasses.replace(problem, part="long", max_decode_q_len=limit, config=for_prefill),
    ]


def all_short(problem: Problem) -> bool:
    """Whether every sequence is known, or hinted, to have few enough queries for the decode kernel."""
    if problem.batch_invariant:  # a hint must not choose the kernel
        return not (problem.packed or problem.chunk_invariant) and problem.q_size <= max(1, FEW_ROWS // problem.group)
    return problem.max_seqlen_q.at_most(_short_q_len(problem, MAX_ROWS))


def all_turns(problem: Problem, gpu: Gpu) -> bool:
    """Whether a 4-d batch is a few queries over a long context, on which prefill would leave half of the SMs idle."""
    if problem.packed or problem.batch_invariant:
        return False
    programs = grid_size(problem, problem.q_size * problem.group, PREFILL_ROWS.value)
    return 2 * programs < gpu.sm_count and _may_have_long_context(problem)


def max_turn_len(problem: Problem, gpu: Gpu) -> int:
    """Return the most queries of a short turn. Past it, one sequence's tiles of rows fill the SMs with no split."""
    return (gpu.sm_count - 1) // problem.kv.kv_heads * _mixed_rows(problem) // problem.group


def _short_q_len(problem: Problem, rows: int) -> int:
    """A latent cache has many rows for each token, and prefill no taller tiles for them, so a draft stays in decode."""
    return max(rows // problem.group, DRAFT_TOKENS if problem.kv.latent and not problem.batch_invariant else 1)


def _needs_both(problem: Problem, gpu: Gpu, config_is_prefill: bool) -> bool:
    if problem.packed and problem.paged:
        return config_is_prefill or not all_short(problem)  # should the hint be wrong, decode is right for any length
    if problem.config:
        return False
    if problem.packed:  # self-attention has no more keys than queries, and so no turn
        return problem.k_size - problem.q_size >= LONG_CONTEXT.value // 2 and _may_have_long_context(problem)
    if not problem.paged or all_short(problem) or all_turns(problem, gpu):
        return False
    return problem.q_size <= max_turn_len(problem, gpu) and _may_have_long_context(problem)


def _may_have_long_context(problem: Problem) -> bool:
    keys = max(LONG_CONTEXT.value, 0 if problem.packed else KEYS_PER_QUERY.value * problem.q_size)
    return problem.k_size >= keys if problem.batch_invariant else not problem.max_seqlen_k.at_most(keys - 1)


def _mixed_rows(problem: Problem) -> int:
    """Return the rows of the decode kernel's tile when it shares a batch with prefill."""
    if problem.batch_invariant:  # one tile must serve every batch, and most have one query per sequence
        return FEW_ROWS
    if problem.packed and problem.kv.quantised:  # so has most of a mixed batch, and 8 bits pay for each row
        return min(max(power_of_two(DRAFT_TOKENS * problem.group), FEW_ROWS), MAX_ROWS)
    return MAX_ROWS
