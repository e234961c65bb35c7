"""Command-line options for a case."""

import argparse
from typing import Any

from tileattn_bench.units import parse_count
from tileattn_bench.workload.case import CHOICES, LATENT, Case

COUNTS = {
    "batch": "number of sequences",
    "seq": "keys in the longest sequence; 8k is 8192",
    "q_len": "query tokens per sequence (default: 1 for decode, else --seq)",
    "heads": "query heads",
    "kv_heads": "KV heads",
    "dim": "head dimension of q and k",
    "v_dim": "head dimension of v (default: --dim, or with --latent at most 512)",
    "top_k": "call sparse_attention, with this many keys for each query token",
    "window": "sliding window in tokens",
    "page_size": "tokens per page",
}
WORDS = {
    "dtype": "dtype of q, k and v",
    "kv_dtype": "dtype of the paged cache; fp8 is e4m3. With prefill, this also makes K and V come from pages",
    "v_dtype": "dtype of the paged cache's V (default: that of its K)",
    "lengths": "even: all are --seq; ragged: uniform up to --seq; skewed: one is --seq, the rest 256 times shorter",
    "layout": "order within a page: heads first (hnd), tokens first (nhd), or K and V side by side (vllm)",
    "scales": "whether an 8-bit cache has a scale per token, head or tensor; int4 always has one per token",
}
SWITCHES = {
    "causal": "causal mask (default: on)",
    "latent": "a latent cache, whose values are part of its keys (default: --kv-heads 1 --dim 576 --page-size 64)",
    "rotate": "store the cache Hadamard-rotated",
    "step": "call decode_step, which also appends, instead of paged_attention",
}


def add_case_arguments(parser: argparse.ArgumentParser, several: tuple[str, ...] = ()) -> None:
    """Add the shape options. One that is left out parses as None, and those named in `several` take a list."""
    group = parser.add_argument_group("shape")

    def add(name: str, text: str, **how: Any) -> None:
        how |= {"nargs": "+"} if name in several else {}
        group.add_argument(f"--{name.replace('_', '-')}", help=text, **how)

    for name, text in COUNTS.items():
        add(name, text, type=parse_count, metavar="N")
    for name, text in WORDS.items():
        add(name, text, choices=CHOICES[name])
    add("softcap", "turn each score into X * tanh(score / X)", type=float, metavar="X")
    if "pattern" in several:  # The model of inspect and tune does not know which tiles a pattern hides.
        add(
            "pattern",
            "a mask or a bias; tree is for decode, and the others for dense calls",
            choices=CHOICES["pattern"],
        )
    for name, text in SWITCHES.items():
        add(name, text, action=argparse.BooleanOptionalAction)


def given_fields(args: argparse.Namespace) -> dict[str, Any]:
    values = {name: getattr(args, name, None) for name in (*COUNTS, *WORDS, *SWITCHES, "softcap", "pattern")}
    return {name: value for name, value in values.items() if value is not None}


def with_given(defaults: dict[str, Any], given: dict[str, Any]) -> dict[str, Any]:
    """Return a case's fields. A latent cache has defaults of its own, which overrule `defaults`."""
    return defaults | (LATENT if given.get("latent") else {}) | given


def case_from(args: argparse.Namespace, kernel: str, **defaults: Any) -> Case:
    """Build a case from the options given, falling back on `defaults` and then on Case's own defaults."""
    return Case(kernel=kernel, **with_given(defaults, given_fields(args)))
