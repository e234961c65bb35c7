"""Many queries: each program takes one tile of rows through all of its keys."""

import triton
import triton.language as tl

from tileattn.device.attend import Queries, attend, store_result
from tileattn.device.keys import Keys
from tileattn.device.order import my_tile
from tileattn.device.scores import Scoring
from tileattn.device.sequences import SIZES, Batch, Index, query_rows, sequence
from tileattn.device.spec import tiled_name
from tileattn.device.tiles import key_span


@triton.jit(do_not_specialize=[*SIZES, "section", "short"], repr=tiled_name("prefill_kernel"))
def prefill_kernel(
    queries: Queries,
    keys: Keys,
    k_tma: tl.tensor,
    v_tma: tl.tensor,
    scoring: Scoring,
    index: Index,
    size: int,
    q_size: int,
    k_size: int,
    table_stride: int,
    section: int,
    short: int,  # sequences with no more queries than this are the decode kernel's
    S: tl.constexpr,
) -> None:
    batch = Batch(index, size, q_size, k_size, table_stride)
    id, kv_head, first = my_tile(batch, index.cu_q, q_size, section, S.group, True, S)
    seq = sequence(batch, id)
    if first < seq.q_len * S.group and seq.q_len > short:
        rows = query_rows(batch, seq, kv_head, first + tl.arange(0, S.block_m), S)
        span = key_span(seq, first, first + S.block_m, scoring, S)
        out, lse = attend(queries.q, keys, (k_tma, v_tma), batch, scoring, seq, rows, span, True, S)
        store_result(queries, seq, rows, out, lse, S)
