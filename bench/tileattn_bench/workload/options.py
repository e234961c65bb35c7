"""Command-line options for a case and for tile configs."""

import argparse
import dataclasses
import itertools
from typing import Any

from tileattn.config import CONFIG_TYPES, Config, check_setting
from tileattn_bench.units import parse_count
from tileattn_bench.workload.case import CHOICES, Case

COUNTS = {
    "batch": "sequences",
    "seq": "keys in the longest sequence; 8k is 8192",
    "q_len": "query tokens a sequence (default: 1 for decode, else all)",
    "heads": "query heads",
    "kv_heads": "KV heads",
    "dim": "head dimension",
    "window": "sliding window in tokens",
    "page_size": "tokens a page",
}
WORDS = {
    "dtype": "type of q, k and v",
    "kv_dtype": "type of the paged cache; fp8 is e4m3 (with prefill: read K and V from pages)",
    "lengths": "ragged: drawn evenly up to --seq; skewed: one of --seq and the rest 256 times shorter",
    "layout": "order within a page: heads first, tokens first, or vLLM's K and V side by side",
    "scales": "an 8-bit cache has one scale for each of these",
}
SWITCHES = {
    "causal": "causal mask (default: on)",
    "rotate": "keep the cache Hadamard-rotated",
    "step": "decode_step, which also appends, in place of paged_attention",
}
MOST_CONFIGS = 10_000


def add_case_arguments(parser: argparse.ArgumentParser, several: tuple[str, ...] = ()) -> None:
    """Options left out parse as None. Those named in `several` take a list."""
    group = parser.add_argument_group("shape")

    def add(name: str, text: str, **how: Any) -> None:
        how |= {"nargs": "+"} if name in several else {}
        group.add_argument(f"--{name.replace('_', '-')}", help=text, **how)

    for name, text in COUNTS.items():
        add(name, text, type=parse_count, metavar="N")
    for name, text in WORDS.items():
        add(name, text, choices=CHOICES[name])
    add("softcap", "cap on the scores, through tanh", type=float, metavar="X")
    for name, text in SWITCHES.items():
        add(name, text, action=argparse.BooleanOptionalAction)


def given_fields(args: argparse.Namespace) -> dict[str, Any]:
    values = {name: getattr(args, name) for name in (*COUNTS, *WORDS, *SWITCHES, "softcap")}
    return {name: value for name, value in values.items() if value is not None}


def case_from(args: argparse.Namespace, kernel: str, **defaults: Any) -> Case:
    """The options given, then the command's `defaults`, then Case's own."""
    return Case(kernel=kernel, **(defaults | given_fields(args)))


def parse_grid(text: str, kernel: str) -> list[dict[str, Any]]:
    """`block_m=64,128,num_warps=8` gives the settings of two configs. Apply each with `dataclasses.replace`."""
    accepted = [field.name for field in dataclasses.fields(CONFIG_TYPES[kernel])]
    axes: dict[str, list[Any]] = {}
    name = ""
    for item in text.replace(",", " ").split():
        if "=" in item:
            name, item = item.split("=", 1)
        if name not in accepted:
            raise ValueError(f"--config for {kernel} takes NAME=VALUE of {', '.join(accepted)}, got {name or item!r}")
        value = int(item) if item.isdecimal() else {"true": True, "false": False}.get(item.lower(), item)
        check_setting(name, value)
        if value not in axes.setdefault(name, []):
            axes[name].append(value)
    grid = list(itertools.islice(itertools.product(*axes.values()), MOST_CONFIGS + 1))
    if len(grid) > MOST_CONFIGS:
        raise ValueError(f"--config may span at most {MOST_CONFIGS:,} configs")
    return [dict(zip(axes, values, strict=True)) for values in grid]


def parse_config(text: str, kernel: str) -> dict[str, Any]:
    """The settings of one config, as in `block_m=128,num_warps=8`."""
    first, *others = parse_grid(text, kernel)
    if others:
        raise ValueError(f"--config takes one value a setting here (inspect and tune take grids), got {text!r}")
    return first


def format_config(config: Config) -> str:
    """As `--config` takes it."""
    return ",".join(f"{name}={str(value).lower()}" for name, value in dataclasses.asdict(config).items())
