"""The decode kernel for a latent cache on sm_90. Each SM has one program, of a leader, a follower and a loader.

The output of 64 rows by 512 channels fills the registers of two warpgroups. So the leader and the follower each own
half of its channels, and the leader alone computes the scores.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from tileattn.device.common.scores import Scoring
from tileattn.device.common.sequences import SIZES, Batch, IndexTensors
from tileattn.device.common.spec import ConstSpec, tiled_name
from tileattn.device.common.views import KVViews, QueryViews
from tileattn.device.hopper.decode_buffers import allocate_buffers
from tileattn.device.hopper.decode_consumers import follower, leader
from tileattn.device.hopper.decode_jobs import note_first_split, this_team
from tileattn.device.hopper.decode_loader import loader
from tileattn.device.triton.merge import States
from tileattn.device.triton.shares import Routing, find_share, route


@gluon.jit(do_not_specialize=[*SIZES, "max_q_len", "max_turn_len", "sm_count"], repr=tiled_name("hopper_decode_kernel"))
def hopper_decode_kernel(
    queries: QueryViews,
    kv: KVViews,
    scoring: Scoring,
    partials: States,  # (slot, row of the item)
    first_splits: gl.tensor,  # for the merge kernel
    taken: gl.tensor,  # where to mark the sequences that a prefill kernel must skip, or None
    index: IndexTensors,
    size: int,
    q_size: int,
    k_size: int,
    table_stride: int,
    max_q_len: int,  # these three are for `route`
    max_turn_len: int,
    sm_count: int,
    stages: gl.constexpr,
    spec: ConstSpec,
) -> None:
    gdc_wait()  # before any access to memory: the kernel ahead may still be running
    batch, team = Batch(index, size, q_size, k_size, table_stride), this_team(spec)
    if taken is None:
        routing = Routing(max_q_len, gl.to_tensor(0), gl.to_tensor(0))
    else:
        routing = route(team, batch, scoring, max_q_len, max_turn_len, sm_count, spec)
    share = find_share(team, batch, scoring, routing, taken, spec)
    note_first_split(first_splits, share, batch, scoring, routing, spec)
    gdc_launch_dependents()

    buffers = allocate_buffers(queries.q.ptr.dtype.element_ty, stages, spec)
    gl.warp_specialize(
        [
            (leader, (buffers, queries, partials, kv, batch, scoring, spec)),
            (follower, (buffers, queries, partials, batch, spec)),
            (loader, (buffers, share, routing, kv, batch, scoring, spec)),
        ],
        [4, 4],
        [176, 96],  # which leaves 232 for the leader. With eight fewer, any of the three spills in its loop.
    )
