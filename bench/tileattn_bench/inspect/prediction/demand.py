"""What a launch has to do: the tiles and items of its programs, in the order in which they start, and its bytes."""

import math
from typing import Any, NamedTuple

import numpy as np

from tileattn.device.hopper.warpgroup import ROWS
from tileattn.device.triton.shares import KEYS_PER_QUERY, LONG_CONTEXT, MIN_SPLIT, PREFILL_ROWS
from tileattn.device.triton.splits import fan_in
from tileattn.planning.division import max_turn_len
from tileattn.planning.head_splits import divide_work
from tileattn.planning.kernel import Choice
from tileattn.planning.kernels.decode import fixed_splits
from tileattn.planning.sizes import cdiv, expected_keys, l2_section, token_bytes
from tileattn.runtime import Launch
from tileattn_bench.costs import FP32_BYTES
from tileattn_bench.inspect.prediction.tiles import key_tiles, query_tiles
from tileattn_bench.workload import Case
from tileattn_bench.workload.case import DTYPES

LAST_JOBS = 8192  # are played one by one. Those before them are taken to fill the SMs evenly.
HOPPER_SECTION = 32  # streams, at most
ORDERED_WAIT = 5  # laps. It is about what the fixed order of dq costs a program in the simulation of docs/hopper.md.


class Demand(NamedTuple):
    """A job is what an SM takes at a time: a program, or an item where the programs draw their items by ticket.

    Its four counts are inner tiles, edge tiles, items that start a program, and later items.
    """

    jobs: int
    total: np.ndarray  # (4,), over all jobs
    last: np.ndarray  # (up to LAST_JOBS, 4)
    memory_bytes: float  # that pass to or from the card's memory
    tile_bytes: int = 0  # that each tile loads, or adds to
    item_bytes: int = 0  # that each item loads and stores besides
    cached: bool = True  # whether tiles come from L2
    prefetches: bool = False  # whether an item's first loads start during the item before it
    peeled: bool = False  # whether an item's first tile runs outside the loops, and is left out of their counts
    waiting_laps: int = 0  # that each item spends waiting for another program
    merge_levels: int = 0  # of the tree in which partial results meet at the end


def even_demand(programs: int, tiles: float, memory_bytes: float, **more: Any) -> Demand:
    """Return that of programs that each have one item, and an equal part of the tiles."""
    return _alike(programs, np.array([tiles / programs, 0, 1, 0]), memory_bytes, **more)


def demand_of(launch: Launch, case: Case) -> Demand:
    """A variant that has no rule here is taken to divide its work as the plain kernel does."""
    name, choice = launch.kernel.__name__, launch.choice
    if choice is None:
        return even_demand(launch.programs, 0, _side_bytes(name, case))
    if choice.kernel.work == "decode":
        return _decode(choice, case, launch.programs)
    spec = launch.constants.get("spec", choice.spec)
    if choice.kernel.work == "backward" and name != "dq_kernel":
        return _over_queries(choice, case, spec.block_m, spec.block_n)
    return _over_keys(choice, case, spec.block_m, spec.block_n)


def _over_keys(choice: Choice[Any], case: Case, block_m: int, block_n: int) -> Demand:
    """Prefill and dq: an item is a tile of query rows, and the last rows start first."""
    problem, persistent = choice.problem, choice.kernel.variant == "hopper"
    lengths = _lengths(choice, case)
    tiles = key_tiles(problem, case.queries, lengths, block_m, block_n)[:, ::-1]
    section = l2_section(problem, choice.gpu, expected_keys(problem))
    if persistent:
        section = min(section, HOPPER_SECTION)
        edge = np.minimum(tiles[..., 1], 1)  # the peeled tile is an edge tile, if the item has one
        tiles = np.maximum(tiles - np.stack([1 - edge, edge], axis=-1), 0)
    # Backward also reads the output and its gradient, and writes dq in place of the output.
    row_bytes = (problem.kv.qk_dim + problem.kv.v_dim) * problem.dtype.itemsize * (1 + problem.backward)
    memory = len(lengths) * case.queries * case.heads * row_bytes + case.kv_bytes * lengths.sum() / sum(case.seq_lens)
    demand = _in_sections(tiles, problem.kv.kv_heads, section, persistent, memory)
    return demand._replace(tile_bytes=block_n * _key_bytes(choice), item_bytes=block_m * row_bytes, peeled=persistent)


def _over_queries(choice: Choice[Any], case: Case, block_m: int, block_n: int) -> Demand:
    """dk and dv: an item is a tile of keys, past which stream the queries of one or more heads."""
    problem, row_bytes = choice.problem, token_bytes(choice.problem.kv)
    splits, section = 1, l2_section(problem, choice.gpu, case.queries * problem.group)
    query_bytes = row_bytes
    if adds_to_dq := choice.kernel.variant == "hopper":
        _, _, splits, section, _ = divide_work(problem, choice.gpu, choice.config, choice.config.head_splits)
        query_bytes += problem.kv.qk_dim * FP32_BYTES
    tiles = query_tiles(problem, case.queries, case.seq, block_m, block_n) * (problem.group // splits)
    # Each split but the first loads the fp32 sums of the one before it, which stored them.
    key_bytes = 2 * row_bytes + (splits - 1) / splits * 2 * (problem.kv.qk_dim + problem.kv.v_dim) * FP32_BYTES
    queries, keys = case.batch * case.queries * case.heads, problem.streams * case.seq * splits
    memory = queries * (2 * query_bytes - row_bytes) + keys * key_bytes
    demand = _in_sections(tiles, problem.streams * splits, section, False, memory, narrow_first=adds_to_dq)
    waiting = ORDERED_WAIT * (adds_to_dq and problem.deterministic)
    return demand._replace(
        tile_bytes=block_n * query_bytes, item_bytes=round(block_m * key_bytes), waiting_laps=waiting
    )


def _in_sections(
    tiles: np.ndarray, copies: int, section: int, persistent: bool, memory: float, narrow_first: bool = False
) -> Demand:
    """Each row of `tiles` (sequences, items, 2) is `copies` streams. A section's streams take turns, item by item."""
    sequences, items, _ = tiles.shape
    if not sequences:
        return even_demand(1, 0, 0)
    streams = sequences * copies
    stream = np.arange(max(streams - max(2 * section, LAST_JOBS // items), 0), streams)
    sections = (stream + (-streams % section if narrow_first else 0)) // section
    if persistent:  # its last section takes in a narrow one
        sections = np.minimum(sections, max(streams // section - 1, 0))
    order = np.argsort((sections[:, None] * items + np.arange(items)).ravel(), kind="stable")[-LAST_JOBS:]
    counts = tiles[stream[order // items] // copies, order % items]
    kind = np.array([0, 1] if persistent else [1, 0])
    total = np.concatenate([tiles.sum((0, 1)) * copies, kind * streams * items])
    last = np.hstack([counts, np.tile(kind, (len(counts), 1))])
    return Demand(streams * items, total, last, memory, prefetches=persistent)


def _decode(choice: Choice[Any], case: Case, programs: int) -> Demand:
    """The programs take equal shares of the line of all tiles, on which an item's start counts as one more.

    In the Hopper kernel a team of programs takes a share, and a later launch loads the partial results and merges them.
    """
    problem, config, lengths = choice.problem, choice.config, _lengths(choice, case)
    if not len(lengths):
        return even_demand(programs, 0, 0)
    rows = problem.q_size * problem.group
    if case.top_k:  # Its one loop masks every tile, and stands as the inner loop.
        tiles = np.tile([cdiv(case.top_k, config.block_n), 0], (problem.batch, 1))
    else:
        tiles = key_tiles(problem, case.queries, lengths, rows, config.block_n)[:, 0]
    costs, items = tiles.sum(1) + 1, problem.kv.kv_heads * cdiv(rows, config.block_m)
    line, longest = items * int(costs.sum()), int(costs.max())
    hopper = choice.kernel.variant == "hopper"
    team = config.block_m // ROWS.value if hopper else 1
    share, cuts = max(cdiv(line, programs // team), MIN_SPLIT.value), 0
    if splits := not hopper and fixed_splits(problem, config):  # a split belongs whole to the share in which it starts
        sizes = np.maximum(-(-costs // splits), MIN_SPLIT.value)
        size, starts = int(sizes.max()), items * int((-(-costs // sizes)).sum())
        share, most_splits = cdiv(share, size) * size, cdiv(longest, size)
    else:
        cuts = cdiv(line, share) - 1 if share % longest or costs.min() < longest else 0
        starts, most_splits = items * len(costs) + cuts, min(cdiv(longest, share) + 1, cuts + 1)
    working = cdiv(line, share)
    each = np.array([*(items * tiles.sum(0) * share / line), 1, max(starts * share / line - 1, 0)])
    memory, cached = _decode_traffic(choice, case, lengths, items // problem.kv.kv_heads)
    width = max(most_splits, 2) if hopper else fan_in(config.block_m, choice.spec.v.block_d)
    if hopper:
        partials = cuts + min(cuts, items * len(costs))
        memory += 2 * partials * min(rows, config.block_m) * problem.kv.v_dim * FP32_BYTES
    return _alike(
        working * team,
        each,
        memory,
        tile_bytes=config.block_n * _key_bytes(choice),
        item_bytes=min(rows, config.block_m // team) * (problem.kv.qk_dim + problem.kv.v_dim) * problem.dtype.itemsize,
        cached=cached,
        merge_levels=math.ceil(math.log(most_splits, width)),
    )


def _decode_traffic(choice: Choice[Any], case: Case, lengths: np.ndarray, row_tiles: int) -> tuple[float, bool]:
    """Return the bytes that pass to or from memory, and whether most tiles come from L2.

    The items that share keys seldom read them at the same time, so L2 serves them only if it holds all the keys.
    """
    once, l2_bytes = case.cost.bytes * lengths.sum() / sum(case.seq_lens), choice.gpu.l2_bytes
    if not case.top_k:
        return once if once <= l2_bytes else once * row_tiles, False
    loaded = row_tiles * case.cost.flops // case.per_token.pair_flops() * case.per_token.key_bytes
    if case.kv_bytes <= l2_bytes:
        return once, loaded > 2 * case.kv_bytes
    return once - case.kv_bytes + loaded, False


def _alike(jobs: int, each: np.ndarray, memory_bytes: float, **more: Any) -> Demand:
    return Demand(jobs, jobs * each, np.tile(each, (min(jobs, LAST_JOBS), 1)), memory_bytes, **more)


def _lengths(choice: Choice[Any], case: Case) -> np.ndarray:
    """Return the lengths of the sequences that the launch takes. `route` in shares.py divides a batch so."""
    problem, gpu, lengths = choice.problem, choice.gpu, np.array(case.seq_lens)
    if problem.part == "all":
        return lengths
    keys = np.minimum(lengths, case.queries + case.window - 1) if case.window else lengths
    programs = problem.kv.kv_heads * cdiv(case.queries * problem.group, PREFILL_ROWS.value)
    load = programs * int((keys - case.causal * (case.queries // 2)).sum())
    is_turn = keys >= max(LONG_CONTEXT.value, 2 * load // gpu.sm_count + 1, KEYS_PER_QUERY.value * case.queries)
    short = (is_turn & (case.queries <= max_turn_len(problem, gpu))) | (case.queries <= problem.max_decode_q_len)
    return lengths[short == (problem.part == "short")]


def _key_bytes(choice: Choice[Any]) -> int:
    kv = choice.problem.kv
    return token_bytes(kv) + FP32_BYTES * (kv.k_token_scales + (kv.v_token_scales and not kv.latent))


def _side_bytes(name: str, case: Case) -> int:
    """Return the bytes that one of the small kernels with no config moves."""
    size, (dim, v_dim) = DTYPES[case.dtype].itemsize, case.dims
    per_token = {
        # the output, its gradient, and zeros for dq
        "prepare_backward_kernel": case.heads * (2 * v_dim * size + dim * FP32_BYTES),
        "round_dq_kernel": case.heads * dim * (FP32_BYTES + size),
        "append_kernel": case.unquantised_bytes + case.per_token.key_bytes,
    }
    return case.batch * case.queries * per_token.get(name, 0)
