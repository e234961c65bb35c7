"""The launches of a forward pass: which of the two kernels takes which sequences, and on what grid."""

import torch

from tileattn.config import Choice, DecodeConfig, PrefillConfig, unpack
from tileattn.device.decode import Scratch, combine_kernel, decode_kernel
from tileattn.device.merge import States
from tileattn.device.prefill import prefill_kernel
from tileattn.device.views import View
from tileattn.launch.arguments import SM_REGISTERS, cdiv, descriptors
from tileattn.launch.call import Call, Plan
from tileattn.launch.choice import choose, tiled
from tileattn.launch.replay import scratch
from tileattn.runtime import Launch

DECODE_ROWS = 64  # up to here a sequence's time is that of reading its keys
FEW_ROWS = 16  # with fixed splits, whose scratch has room for every row of every sequence
PREFILL_ROWS = 128  # of a usual tile
LONG_CONTEXT = 2048
INVARIANT_SPLITS = 16
COMBINE_LANES = 8
MANY_PIECES = 16  # of one item


def forward(call: Call, plan: Plan) -> list[Launch]:
    config, q_len = unpack(plan.config), call.packing.max_seqlen_q
    splits = plan.num_splits or getattr(config, "num_splits", 0) or INVARIANT_SPLITS * plan.batch_invariant
    fixed = plan.batch_invariant or (splits and call.packed)
    short = max(1, (FEW_ROWS if fixed else DECODE_ROWS) // call.group)  # queries

    if call.packed and call.paged:
        if q_len <= short and not splits and not isinstance(config, PrefillConfig):
            return _decode(call, plan, config, splits, call.q_size, q_len)  # right for any length, should the hint lie
        if call.kv.k_scale is not None:  # most of a mixed batch has one query, and a tall 8-bit tile would slow it
            short = max(1, FEW_ROWS // call.group)
        for_decode, for_prefill = (config, None) if isinstance(config, DecodeConfig) else (None, config)
        decode = _decode(call, plan, for_decode, splits, short, min(short, q_len))
        return decode + _prefill(call, plan, for_prefill, short)
    if config:
        decodes = isinstance(config, DecodeConfig)
    else:
        decodes = (call.paged and q_len <= short) or (not plan.batch_invariant and _prefill_would_idle(call))
    return _decode(call, plan, config, splits, q_len, q_len) if decodes else _prefill(call, plan, config, 0)


def _prefill_would_idle(call: Call) -> bool:
    """Few queries over a long context, as in a short turn on a cached prefix: only splitting the keys fills the SMs."""
    long = call.packing.max_seqlen_k >= max(LONG_CONTEXT, 4 * call.q_size)
    return long and not call.packed and 2 * call.tiles(call.q_size * call.group, PREFILL_ROWS) < call.gpu.sm_count


def _prefill(call: Call, plan: Plan, config: PrefillConfig | None, short: int) -> list[Launch]:
    def build(choice: Choice) -> list[Launch]:
        S = call.spec(choice.config)
        tma = descriptors(call.kv[:2], S, call.gpu.arch) if call.may_use_tma(choice.config) else (None, None)
        section = call.section(call.packing.max_seqlen_k)
        args = call.queries, call.keys, *tma, call.scoring, call.index, *call.sizes, section, short
        return [tiled(prefill_kernel, call.tiles(call.q_size * call.group, S.block_m), args, S, choice)]

    # A batch-invariant call's tiles must not follow the batch: so no table, and one length for the default.
    bucket = call.bucket("prefill", PREFILL_ROWS if plan.batch_invariant else call.packing.max_seqlen_q)
    return choose(call, bucket, config, build, tuned=not plan.batch_invariant)


def _decode(call: Call, plan: Plan, config: DecodeConfig | None, splits: int, short: int, q_len: int) -> list[Launch]:
    """For the sequences of up to `short` queries, which are expected to have `q_len`."""

    def build(choice: Choice) -> list[Launch]:
        assert isinstance(choice.config, DecodeConfig)
        S, pieces = call.spec(choice.config), splits or (0 if call.packed else choice.config.num_splits)
        rows = min(short * call.group, S.block_m)
        if pieces:
            items = (call.batch + call.packed) * call.kv_heads * cdiv(short * call.group, S.block_m)
            programs, opened = items * pieces, 0
        else:
            programs = opened = call.gpu.sm_count * choice.config.programs_per_sm
        partial = _scratch(call, programs, opened, rows if pieces != 1 else 0)
        shared = partial, call.index, *call.sizes
        args = call.queries, call.keys, call.scoring, *shared, short, pieces or None
        decode = tiled(decode_kernel, programs, args, S, choice, maxnreg=_register_limit(choice.config))
        if pieces == 1:
            return [decode]
        lanes, many = min(rows, COMBINE_LANES), (pieces or programs // (call.batch * call.kv_heads or 1)) > MANY_PIECES
        tile = {"block": 64 if many else 8, "num_warps": 8 if many else 1, "S": S, "enable_fp_fusion": True}
        return [decode, Launch(combine_kernel, programs * lanes, (call.queries, *shared, lanes), tile)]

    if not call.q.numel():
        return []
    bucket = call.bucket("decode", 1 if plan.batch_invariant else q_len)
    return choose(call, bucket, config, build, tuned=not plan.batch_invariant)


def _register_limit(config: DecodeConfig) -> int:
    """Even shares end together only if all the programs of an SM are on it at once."""
    share = SM_REGISTERS // (config.programs_per_sm * config.num_warps * 32) // 8 * 8
    return min(max(share, 64), 255)


def _scratch(call: Call, programs: int, opened: int, rows: int) -> Scratch:
    slots, dim, device = programs + opened, call.facts["dim"], call.device
    outs = View(scratch((slots, rows, dim), torch.float32, device), rows * dim, dim, 0)
    lses = View(scratch((slots, rows, 2), torch.float32, device), 2 * rows, 2, 0)
    return Scratch(States(outs, lses, 1), scratch((programs, 3), torch.int32, device), opened)
