"""One shape of one kernel, as plain values."""

import random
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch

from tileattn.formats import FORMATS
from tileattn_bench import costs
from tileattn_bench.units import format_count
from tileattn_bench.workload.patterns import PATTERNS, Pattern, Shape, make_pattern

KERNELS = ("prefill", "backward", "decode")
DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}
EIGHT_BIT = {each.name: each.dtype for each in FORMATS.values() if each.bits == 8}
KV_DTYPES = DTYPES | EIGHT_BIT

CHOICES = {
    "kernel": KERNELS,
    "dtype": tuple(DTYPES),
    "kv_dtype": tuple(KV_DTYPES),
    "lengths": ("even", "ragged", "skewed"),
    "layout": ("hnd", "nhd", "vllm"),
    "scales": ("token", "head", "tensor"),
    "pattern": tuple(PATTERNS),
}
LIMITS = {"batch": 2**20, "seq": 2**24, "q_len": 2**24, "heads": 1024, "kv_heads": 1024, "page_size": 2**24}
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
    dim: int = 128
    dtype: str = "bf16"
    causal: bool = True
    window: int | None = None  # the number of keys that a query sees, its own included
    softcap: float = 0.0
    pattern: str | None = None  # a mask or a bias, from patterns.py
    # The rest describes a paged cache. Decode always has one; prefill has one if `kv_dtype` is given.
    kv_dtype: str | None = None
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
        for name, most in (LIMITS | {"window": LIMITS["seq"]}).items():
            if (value := getattr(self, name)) is not None and not 1 <= value <= most:
                raise ValueError(f"{name} must be from 1 to {most:,}, got {value:,}")
        if self.dim % 8 or not 16 <= self.dim <= 256:
            raise ValueError(f"dim must be a multiple of 8 from 16 to 256, got {self.dim}")
        if self.heads % self.kv_heads:
            raise ValueError(f"heads must be a multiple of kv_heads, got {self.heads} and {self.kv_heads}")
        if self.queries > self.seq:
            raise ValueError(f"q_len must be at most seq, got {self.queries} and {self.seq}")
        if not 0 <= self.softcap < float("inf"):
            raise ValueError(f"softcap must be 0 (off) or a positive number, got {self.softcap}")
        if self.batch * max(self.seq, self.page_size) * self.heads * self.dim > MAX_ELEMENTS:
            raise ValueError(f"batch {self.batch:,} at seq {self.seq:,} is more than any GPU holds")
        if self.cache_dtype != self.dtype and not self.quantised:
            eight_bit = ", ".join(EIGHT_BIT)
            raise ValueError(f"kv_dtype must be dtype ({self.dtype}) or one of {eight_bit}, got {self.kv_dtype}")
        if self.kernel == "backward" and self.kv_dtype:
            raise ValueError(f"backward has no paged cache, so it takes no kv_dtype, got {self.kv_dtype}")
        if not self.paged and (self.rotate or self.step or self.lengths != "even"):
            raise ValueError("rotate, step and uneven lengths need a paged cache: decode, or prefill with kv_dtype")
        if not self.causal and self.window:
            raise ValueError("window needs a causal mask")
        if self.pattern:
            self._check_pattern()
            object.__setattr__(self, "causal", self.causal and PATTERNS[self.pattern].causal)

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
        return self.kernel == "decode" or self.kv_dtype is not None

    @property
    def cache_dtype(self) -> str:
        return self.kv_dtype or self.dtype

    @property
    def quantised(self) -> bool:
        return self.cache_dtype in EIGHT_BIT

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
    def options(self) -> dict[str, Any]:
        """Keywords that the library and the reference both take."""
        window = (self.window - 1, 0) if self.window else (-1, -1)
        return {"causal": self.causal, "window": window, "softcap": self.softcap}

    @cached_property
    def cost(self) -> costs.Cost:
        """The minimum memory traffic and FLOPs of the case."""
        traffic, flops = self._cost_without_pattern()
        if pattern := self.pattern_on("meta"):
            pairs = costs.visible_pairs(self.queries, self.seq, causal=self.causal)
            traffic, flops = traffic + pattern.bytes(), flops // pairs * pattern.pairs()
        return costs.Cost(traffic, flops)

    def _cost_without_pattern(self) -> costs.Cost:
        heads = self.heads, self.kv_heads, self.dim, DTYPES[self.dtype].itemsize
        window = self.options["window"]
        if not self.paged:
            formula = costs.backward_cost if self.kernel == "backward" else costs.prefill_cost
            return formula(self.batch, self.queries, self.seq, *heads, causal=self.causal, window=window)
        traffic, flops = costs.decode_cost(
            self.seq_lens, self.queries, *heads, KV_DTYPES[self.cache_dtype].itemsize,
            page_size=self.page_size, token_scales=self.token_scales, window=window,
        )  # fmt: skip
        # A step also reads the new k and v. Writing their cache rows takes the place of reading those rows.
        new = costs.kv_bytes(self.batch * self.queries, *heads[1:]) if self.step else 0
        unmasked = 4 * self.heads * self.dim * self.queries * sum(self.seq_lens)
        return costs.Cost(traffic + new, flops if self.causal else unmasked)

    @property
    def token_scales(self) -> bool:
        return self.quantised and self.scales == "token"

    @property
    def kv_bytes(self) -> int:
        """The size of the K, V and per-token scales that at least one query sees."""
        keys = sum(costs.visible_keys(self.queries, length, self.options["window"]) for length in self.seq_lens)
        stored = costs.kv_bytes(keys, self.kv_heads, self.dim, KV_DTYPES[self.cache_dtype].itemsize)
        return stored + self.token_scales * costs.scale_bytes(keys, self.kv_heads)

    @property
    def phrases(self) -> list[str]:
        """Short descriptions of every field except the kernel, batch and seq."""
        words = [f"q_len {format_count(self.q_len)}"] if self.q_len else []
        words += [f"heads {self.heads}/{self.kv_heads}", f"dim {self.dim}", self.dtype]
        words += ["causal"] * self.causal + ([self.pattern] if self.pattern else ["no mask"] * (not self.causal))
        words += [f"{name} {getattr(self, name):g}" for name in ("window", "softcap") if getattr(self, name)]
        if self.paged:
            words += [self.cache_dtype] * self.quantised
            words += [f"{self.scales} scale"] * (self.quantised and not self.token_scales)
            words += [self.layout, f"page {self.page_size}", self.lengths]
            words += ["rotated"] * self.rotate + ["step"] * self.step
        return words

    def __str__(self) -> str:
        return f"{self.kernel}: batch {self.batch}, seq {format_count(self.seq)}, {', '.join(self.phrases)}"
