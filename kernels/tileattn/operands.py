"""The arguments of the operators, in groups. A group's fields appear in the operator's schema under their own names."""

from typing import NamedTuple

from torch import Tensor

from tileattn.formats import dim_of
from tileattn.mods import NO_MODS, Mods
from tileattn.runtime.hints import Hint


class KV(NamedTuple):
    """A paged cache, or the k and v of a dense call."""

    k_cache: Tensor  # its dtype tells its format: uint8 holds int4
    v_cache: Tensor | None  # None for a latent cache, as are V's scales
    k_token_scales: Tensor | None = None  # (pages, page_size, kv_heads), which an append writes
    v_token_scales: Tensor | None = None
    k_fixed_scale: Tensor | None = None  # one element or (kv_heads,), which is only read
    v_fixed_scale: Tensor | None = None
    k_offset: Tensor | None = None
    rotate: bool = False
    early_queries: bool = True  # whether queries before position 0 attend; otherwise they are padding
    latent_v_dim: int = 0  # the channels of a latent cache's keys that are its values

    @property
    def values(self) -> Tensor:
        """The tensor that holds V."""
        return self.k_cache if self.v_cache is None else self.v_cache

    @property
    def v_dim(self) -> int:
        return self.latent_v_dim if self.v_cache is None else dim_of(self.v_cache)


WRITTEN = KV._fields[:4]  # by an append


class Paging(NamedTuple):
    block_table: Tensor
    seq_lens: Tensor


class Lengths(NamedTuple):
    """The offsets of packed sequences, and the caller's hints. The operator receives each hint as an int."""

    cu_seqlens_q: Tensor | None
    cu_seqlens_k: Tensor | None  # in a paged call, (batch,): the left padding, which `seq_lens` includes
    max_seqlen_q: Hint
    max_seqlen_k: Hint


class Options(NamedTuple):
    """What changes the result. The numbers are as the caller gave them: `problem.describe` checks their ranges."""

    alibi_slopes: Tensor | None
    sinks: Tensor | None
    scale: float | None
    causal: bool
    left: int  # the window; -1 is unbounded
    right: int
    softcap: float


class Masking(NamedTuple):
    """What only `attention` and `varlen_attention` have. The first three have four axes, of which any may be 1."""

    bias: Tensor | None = None
    mask: Tensor | None = None  # None for a TileMask that was made from a mod
    summary: Tensor | None = None  # the TileMask's
    dropout: float = 0.0
    seed: Tensor | None = None  # None if the rate is 0


class Tuning(NamedTuple):
    """What changes only how the work is done. Configs are packed by `config.pack`."""

    config: list[int] | None
    backward_config: list[int] | None = None
    num_splits: int = 0  # 0 leaves it to the config
    batch_invariant: bool = False
    deterministic: bool = True  # whether dq must be summed in a fixed order


class Step(NamedTuple):
    """The new tokens of `decode_step`, and the fields of its Rope."""

    k: Tensor
    v: Tensor | None  # None for a latent cache
    cos: Tensor | None = None
    sin: Tensor | None = None
    interleaved: bool = False
    positions: Tensor | None = None
    offset: int = 0


class Gradients(NamedTuple):
    """What a backward pass receives, and what it fills."""

    d_out: Tensor
    d_lse: Tensor | None
    dq: Tensor
    dk: Tensor
    dv: Tensor
    d_sinks: Tensor | None  # each row's share of its sink's gradient
    d_bias: Tensor | None


class Operands(NamedTuple):
    """All the arguments of one attention call. Every tensor with channels has stride 1 on its last axis."""

    q: Tensor
    out: Tensor
    lse: Tensor | None
    kv: KV
    lengths: Lengths
    options: Options
    tuning: Tuning
    paging: Paging | None = None
    step: Step | None = None
    gradients: Gradients | None = None
    masking: Masking = Masking()
    mods: Mods = NO_MODS
    tree_mask: Tensor | None = None
    more_keys: bool = False  # whether `out` and `lse` may cover more keys than `kv`, as in ring attention
    slots: Tensor | None = None  # of a sparse call, in which each token is a sequence with one query

    @property
    def table(self) -> Tensor | None:
        """What leads from a position to the cache: the block table, or a sparse call's slots."""
        return self.paging.block_table if self.paging else self.slots
