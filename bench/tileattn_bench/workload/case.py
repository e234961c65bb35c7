"""One shape of one kernel, as plain values."""

import random
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch

from tileattn.api.cache_checks import MAX_LATENT_DIM
from tileattn.api.checks import MAX_DIM
from tileattn.formats import FORMATS, INT4, CacheFormat, format_named
from tileattn_bench import costs
from tileattn_bench.units import format_count
from tileattn_bench.workload.patterns import PATTERNS, Pattern, Shape, make_pattern

KERNELS = ("prefill", "backward", "decode")
DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}
QUANTISED = {each.name: each.dtype for each in FORMATS.values() if each.quantised}
KV_DTYPES = DTYPES | QUANTISED
LATENT = {"kv_heads": 1, "dim": MAX_LATENT_DIM, "page_size": 64}  # DeepSeek's, which --latent has for defaults

CHOICES = {
    "kernel": KERNELS,
    "dtype": tuple(DTYPES),
    "kv_dtype": tuple(KV_DTYPES),
    "v_dtype": tuple(KV_DTYPES),
    "lengths": ("even", "ragged", "skewed"),
    "layout": ("hnd", "nhd", "vllm"),
    "scales": ("token", "head", "tensor"),
    "pattern": tuple(PATTERNS),
}
LIMITS = {"batch": 2**20, "seq": 2**24, "q_len": 2**24, "heads": 1024, "kv_heads": 1024, "page_size": 2**24}
MAKE_PAGED = ("kv_dtype", "v_dtype", "latent", "top_k")
MAX_ELEMENTS = 2**40
DRAFT_TOKENS, MAX_DRAFT_TOKENS = 15, 1024  # of a tree


@dataclass(frozen=True, kw_only=True)
class Case:
    kernel: str = "prefill"
    batch: int = 1
    seq: int = 4096  # the number of keys in the longest sequence
    q_len: int | None = None  # None means 1 for decode, DRAFT_TOKENS for a tree, and otherwise `seq`.
    heads: int = 32
    kv_heads: int = 8
    dim: int = 128  # of q and k
    v_dim: int | None = None  # None means `dim`, or for a latent cache at most 512 of it.
    dtype: str = "bf16"
    causal: bool = True
    window: int | None = None  # the number of keys that a query sees, its own included
    softcap: float = 0.0
    pattern: str | None = None  # a mask or a bias, from patterns.py
    # The rest describes a paged cache. Decode always has one; prefill has one if any of the next four is given.
    kv_dtype: str | None = None
    v_dtype: str | None = None  # None means K's format.
    latent: bool = False  # whether V is the first `v_dim` channels of K
    top_k: int | None = None  # the number of keys that a query chooses, for sparse_attention
    lengths: str = "even"
    page_size: int = 16
    layout: str = "hnd"
    scales: str = "token"
    rotate: bool = False
    step: bool = False  # whether to call decode_step, which also appends, instead of paged_attention

    def __post_init__(self) -> None:
        for name, accepted in CHOICES.items():
            if getattr(self, name) not in (*accepted, None):
                raise ValueError(f"{name} must be one of {', '.join(accepted)}, got {getattr(self, name)!r}")
        for name, most in (LIMITS | dict.fromkeys(("window", "top_k"), LIMITS["seq"])).items():
            if (value := getattr(self, name)) is not None and not 1 <= value <= most:
                raise ValueError(f"{name} must be from 1 to {most:,}, got {value:,}")
        self._settle_values()
        for name, most in ("dim", MAX_LATENT_DIM if self.latent else MAX_DIM), ("v_dim", MAX_DIM):
            if (dim := getattr(self, name)) is not None and (dim % 8 or not 16 <= dim <= most):
                raise ValueError(f"{name} must be a multiple of 8 from 16 to {most}, got {dim}")
        if self.heads % self.kv_heads:
            raise ValueError(f"heads must be a multiple of kv_heads, got {self.heads} and {self.kv_heads}")
        if self.queries > self.seq:
            raise ValueError(f"q_len must be at most seq, got {self.queries} and {self.seq}")
        if not 0 <= self.softcap < float("inf"):
            raise ValueError(f"softcap must be 0 (off) or a positive number, got {self.softcap}")
        if self.batch * max(self.seq, self.page_size) * self.heads * max(self.dims) > MAX_ELEMENTS:
            raise ValueError(f"batch {self.batch:,} at seq {self.seq:,} is more than any GPU holds")
        self._check_cache()
        if not self.causal and self.window:
            raise ValueError("window needs a causal mask")
        if self.pattern:
            self._check_pattern()
            object.__setattr__(self, "causal", self.causal and PATTERNS[self.pattern].causal)

    def _settle_values(self) -> None:
        """Equal cases must have equal fields, or `bench compare` would not match them."""
        if self.latent and self.v_dim is None:
            object.__setattr__(self, "v_dim", min(self.dim, MAX_DIM))
        elif not self.latent and self.v_dim == self.dim:
            object.__setattr__(self, "v_dim", None)
        if self.v_dtype == self.cache_dtype and (self.kv_dtype or self.kernel == "decode"):
            object.__setattr__(self, "v_dtype", None)

    def _check_cache(self) -> None:
        for name in "kv_dtype", "v_dtype":
            if (given := getattr(self, name)) not in (None, self.dtype, *QUANTISED):
                raise ValueError(f"{name} must be dtype ({self.dtype}) or one of {', '.join(QUANTISED)}, got {given}")
        for name in MAKE_PAGED if self.kernel == "backward" else ():
            if given := getattr(self, name):
                raise ValueError(f"backward has no paged cache, so it takes no {name}, got {given}")
        if not self.paged and (self.rotate or self.step or self.lengths != "even"):
            raise ValueError("rotate, step and uneven lengths need a paged cache: decode, or prefill with kv_dtype")
        if self.latent and (self.kv_heads > 1 or self.dims[1] > self.dim):
            got = f"kv_heads {self.kv_heads}, dim {self.dim} and v_dim {self.v_dim}"
            raise ValueError(f"a latent cache needs one KV head and a v_dim of at most dim, got {got}")
        if self.latent and (self.v_dtype or self.rotate or INT4 in self.formats):
            raise ValueError("a latent cache takes no v_dtype, rotate or int4")
        if self.top_k and (self.window or self.softcap or self.pattern or self.step or not self.causal):
            raise ValueError(
                "top_k chooses among the keys up to a query, and takes no window, softcap, pattern or step"
            )
        if self.top_k and self.batch * self.queries * self.top_k > MAX_ELEMENTS:
            raise ValueError(
                f"top_k {self.top_k:,} for {self.batch * self.queries:,} tokens is more than any GPU holds"
            )

    def _check_pattern(self) -> None:
        if self.window or self.step or self.lengths != "even":
            raise ValueError("a pattern takes no window, step or uneven lengths")
        if self.pattern == "tree":
            if self.kernel != "decode" or not self.causal or self.queries > MAX_DRAFT_TOKENS:
                raise ValueError(f"the pattern tree needs causal decode, with a q_len of at most {MAX_DRAFT_TOKENS:,}")
        elif self.paged or self.queries != self.seq:
            raise ValueError(f"the pattern {self.pattern} needs prefill or backward, with no cache and no q_len")

    def pattern_on(self, device: torch.device | str) -> Pattern | None:
        shape = Shape(self.batch, self.heads, self.queries, self.seq, self.causal, DTYPES[self.dtype])
        return make_pattern(self.pattern, shape, torch.device(device)) if self.pattern else None

    @property
    def paged(self) -> bool:
        return self.kernel == "decode" or any(getattr(self, name) for name in MAKE_PAGED)

    @property
    def work(self) -> str:
        """The kernel whose config applies. In a sparse prefill each token has keys of its own, as in decode."""
        return "decode" if self.top_k else self.kernel

    @property
    def dims(self) -> tuple[int, int]:
        """That of q and k, and that of v and the output."""
        return self.dim, self.v_dim or self.dim

    @property
    def cache_dtype(self) -> str:
        return self.kv_dtype or self.dtype

    @property
    def formats(self) -> tuple[CacheFormat, CacheFormat]:
        """Those of K and of V."""
        return format_named("kv_dtype", self.cache_dtype), format_named("v_dtype", self.v_dtype or self.cache_dtype)

    @property
    def quantised(self) -> bool:
        """Whether K or V is."""
        return any(each.quantised for each in self.formats)

    def has_token_scales(self, stored: CacheFormat) -> bool:
        return stored is INT4 or (stored.quantised and self.scales == "token")

    @property
    def queries(self) -> int:
        return self.q_len or (DRAFT_TOKENS if self.pattern == "tree" else 1 if self.kernel == "decode" else self.seq)

    @cached_property
    def seq_lens(self) -> list[int]:
        """The lengths.

        The first is `seq`; the others are uniform up to `seq` if ragged, or 256 times shorter if skewed.
        """
        if self.lengths == "ragged":
            draw = random.Random(0)
            return [self.seq] + [draw.randint(self.queries, self.seq) for _ in range(self.batch - 1)]
        others = self.seq if self.lengths == "even" else max(self.seq // 256, self.queries)
        return [self.seq] + [others] * (self.batch - 1)

    @property
    def reach(self) -> tuple[int, int]:
        """The window, as the library takes it."""
        return (self.window - 1, 0) if self.window else costs.NO_WINDOW

    @property
    def options(self) -> dict[str, Any]:
        """Keywords that the library and the reference both take."""
        scale = {"scale": self.dim**-0.5} if self.latent else {}  # It must be given, and this suits random inputs.
        return scale if self.top_k else {"causal": self.causal, "window": self.reach, "softcap": self.softcap} | scale

    @cached_property
    def cost(self) -> costs.Cost:
        """The minimum memory traffic and FLOPs of the case."""
        traffic, flops = self._cost_without_pattern()
        if pattern := self.pattern_on("meta"):
            pairs = costs.visible_pairs(self.queries, self.seq, causal=self.causal)
            traffic, flops = traffic + pattern.bytes(), flops // pairs * pattern.pairs()
        return costs.Cost(traffic, flops)

    def _cost_without_pattern(self) -> costs.Cost:
        heads = self.per_token
        if not self.paged:
            formula = costs.backward_cost if self.kernel == "backward" else costs.prefill_cost
            return formula(self.batch, self.queries, self.seq, heads, causal=self.causal, window=self.reach)
        if self.top_k:
            return costs.sparse_cost(self.seq_lens, self.queries, self.top_k, heads, keys=self.keys_seen)
        traffic, flops = costs.decode_cost(
            self.seq_lens, self.queries, heads, page_size=self.page_size, window=self.reach
        )
        # A step also reads the new k and v. Writing their cache rows takes the place of reading those rows.
        new = self.batch * self.queries * self.unquantised_bytes if self.step else 0
        unmasked = self.queries * sum(self.seq_lens) * heads.pair_flops()
        return costs.Cost(traffic + new, flops if self.causal else unmasked)

    @property
    def stored(self) -> list[tuple[int, CacheFormat]]:
        """The dim and the format of K, and those of V unless it is a part of K."""
        return list(zip(self.dims, self.formats, strict=True))[: 1 if self.latent else 2]

    @property
    def row_bytes(self) -> int:
        """The size of one head's key and value, without their scales."""
        return sum(stored.row_bytes(dim) for dim, stored in self.stored)

    @property
    def unquantised_bytes(self) -> int:
        """The size of one token's k and v in q's dtype."""
        return self.kv_heads * sum(dim for dim, _ in self.stored) * DTYPES[self.dtype].itemsize

    @property
    def per_token(self) -> costs.Heads:
        head = sum(costs.row_bytes(dim, stored.bits, self.has_token_scales(stored)) for dim, stored in self.stored)
        return costs.Heads(self.heads, *self.dims, DTYPES[self.dtype].itemsize, self.kv_heads * head)

    @property
    def keys_seen(self) -> int:
        """The number of keys, in all the sequences, that at least one query sees."""
        if self.top_k:
            return sum(min(length, self.queries * self.top_k) for length in self.seq_lens)
        return sum(costs.visible_keys(self.queries, length, self.reach) for length in self.seq_lens)

    @property
    def kv_bytes(self) -> int:
        """The size of those keys, with their values and per-token scales."""
        return self.keys_seen * self.per_token.key_bytes

    @property
    def phrases(self) -> list[str]:
        """Short descriptions of every field except the kernel, batch and seq."""
        words = [f"q_len {format_count(self.q_len)}"] if self.q_len else []
        dims = f"dim {self.dim}" + f"/{self.v_dim}" * bool(self.v_dim)
        words += [f"heads {self.heads}/{self.kv_heads}", dims, self.dtype] + ["latent"] * self.latent
        words += [f"top {format_count(self.top_k)}"] if self.top_k else []
        words += ["causal"] * self.causal + ([self.pattern] if self.pattern else ["no mask"] * (not self.causal))
        words += [f"{name} {getattr(self, name):g}" for name in ("window", "softcap") if getattr(self, name)]
        if self.paged:
            words += [self.cache_dtype + f"/{self.v_dtype}" * bool(self.v_dtype)] * self.quantised
            fixed = any(each.quantised and not self.has_token_scales(each) for each in self.formats)
            words += [f"{self.scales} scale"] * fixed
            words += [self.layout, f"page {self.page_size}", self.lengths]
            words += ["rotated"] * self.rotate + ["step"] * self.step
        return words

    def __str__(self) -> str:
        return f"{self.kernel}: batch {self.batch}, seq {format_count(self.seq)}, {', '.join(self.phrases)}"
