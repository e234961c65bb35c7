"""tileattn bench accuracy"""

import argparse
import importlib.util
from functools import partial
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import torch

from tileattn_bench.accuracy.formats import FORMATS
from tileattn_bench.accuracy.recall import FACTS, plant
from tileattn_bench.output import print_json, print_table
from tileattn_bench.units import parse_count

TOKENS = 2048
DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
QUANTISERS = {
    "kernels": "The model ran on tileattn's kernels and pages.",
    "reference": "No kernel ran: K and V passed through the reference quantisers, which store the kernels' bytes.",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--model", required=True, help="a causal language model: its Hugging Face name, or a folder")
    add("--text", type=Path, metavar="FILE", help="UTF-8 text (default: Python's manual on special method names)")
    add("--tokens", type=parse_count, help=f"the most tokens to read (default: {TOKENS}, or the model's limit)")
    add("--formats", nargs="+", choices=FORMATS, default=list(FORMATS), metavar="NAME", help=", ".join(FORMATS))
    add("--facts", type=int, choices=range(len(FACTS) + 1), default=len(FACTS), help="planted for recall; 0 skips it")
    add("--dtype", choices=DTYPES, default="fp32", help="the model's type (default: fp32)")
    add("--quantiser", choices=QUANTISERS, help="default: the kernels on a GPU, else the reference")


def run(args: argparse.Namespace) -> int:
    source = read_text(args.text)
    if not importlib.util.find_spec("transformers"):
        raise ImportError("accuracy needs transformers: pip install 'tileattn[hf]'")
    from transformers import AutoConfig, AutoTokenizer

    from tileattn_bench.accuracy.measure import Comparison

    limit = getattr(AutoConfig.from_pretrained(args.model).get_text_config(), "max_position_embeddings", None)
    if args.tokens and limit and args.tokens > limit:
        raise ValueError(f"--tokens is {args.tokens:,}, but {args.model} has {limit:,} positions")
    tokenizer = AutoTokenizer.from_pretrained(args.model)
    text = tokenizer.encode(source, verbose=False)[: args.tokens or min(TOKENS, limit or TOKENS)]
    if len(text) < 2:
        raise ValueError(f"the text must have 2 tokens or more, got {len(text)}")
    context, questions = plant(text, partial(tokenizer.encode, add_special_tokens=False), args.facts)

    quantiser = args.quantiser or ("kernels" if torch.cuda.is_available() else "reference")
    formats = {name: FORMATS[name] for name in args.formats}
    comparison = Comparison(args.model, DTYPES[args.dtype], formats, kernels=quantiser == "kernels")
    quality = comparison.quality(text)
    recall = comparison.recall(context, questions) if questions else {}
    rows = [{"format": name, **figures, "recall": recall.get(name, [])} for name, figures in quality.items()]

    if args.json:
        setting = {"model": args.model, "dtype": args.dtype, "tokens": len(text), "quantiser": quantiser}
        print_json({**setting, "formats": rows})
    else:
        notes = ["KL and top-1 agreement are against the unquantised row, averaged over tokens.", QUANTISERS[quantiser]]
        title = f"{args.model} in {args.dtype}, {len(text):,} tokens"
        print_table([quality_row(row) for row in rows], title=title, notes=notes)
        if questions:
            title = (
                "Recall of a fact by its depth in the context (the answer's probability, and whether greedy gives it)"
            )
            print_table([recall_row(row) for row in rows], title=title)
    return 0


def read_text(path: Path | None) -> str:
    try:
        return path.read_text(encoding="utf-8-sig") if path else topics["specialnames"]
    except UnicodeDecodeError as error:
        raise ValueError(f"--text must be UTF-8, and {path} is not: {error}") from None


def quality_row(row: dict[str, Any]) -> dict[str, object]:
    return {
        "format": row["format"],
        "bytes a token": row["bytes_per_token"],
        "KL": f"{row['kl']:.1e}",
        "top-1 agreement": f"{row['top1_agreement']:.1%}",
        "perplexity": f"{row['perplexity']:.3f}",
    }


def recall_row(row: dict[str, Any]) -> dict[str, object]:
    facts = {f"{f['depth']}%": f"{f['probability']:.2f} {'yes' if f['recalled'] else 'no'}" for f in row["recall"]}
    return {"format": row["format"], **facts}
