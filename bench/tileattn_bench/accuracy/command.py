"""`tileattn bench accuracy`: its options and its tables."""

import argparse
import contextlib
import importlib.util
import sys
from functools import partial
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import torch

from tileattn_bench.accuracy.formats import FORMATS, ComparedFormat
from tileattn_bench.accuracy.recall import FACTS, plant
from tileattn_bench.executor import NO_EMULATOR, add_executor_argument, running
from tileattn_bench.output import print_json, print_table
from tileattn_bench.units import parse_count

TOKENS = 2048
DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
QUANTISERS = ("kernels", "reference")
PLACES = {"cuda": "on the GPU", "emulator": "compiled, in the emulator", "interpreter": "in the interpreter"}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--model", required=True, help="a causal language model: its Hugging Face name, or a folder")
    add("--text", type=Path, metavar="FILE", help="UTF-8 text (default: Python's manual on special method names)")
    add("--tokens", type=parse_count, help=f"read at most this many tokens (default: {TOKENS}, or the model's limit)")
    text = f"{', '.join(FORMATS)} (default: all that the model's cache can have)"
    add("--formats", nargs="+", choices=FORMATS, metavar="NAME", help=text)
    text = "the number of facts to insert for the recall test; 0 skips it (default: %(default)s)"
    add("--facts", type=int, choices=range(len(FACTS) + 1), default=len(FACTS), help=text)
    add("--dtype", choices=DTYPES, default="fp32", help="the model's dtype (default: fp32)")
    text = "what quantises K and V (default: kernels on a GPU or with --kernel-dtype or --executor, else reference)"
    add("--quantiser", choices=QUANTISERS, help=text)
    text = "the dtype in which the kernels get q, k and v (default: --dtype if it has 16 bits, else fp16)"
    add("--kernel-dtype", choices=DTYPES, help=text)
    add_executor_argument(parser)


def run(args: argparse.Namespace) -> int:
    executor = args.execution.executor
    # On a CPU the kernels take minutes for each format, so they run only when an option asks for them.
    wants_kernels = executor == "cuda" or "executor" in args or args.kernel_dtype
    quantiser = args.quantiser or ("kernels" if wants_kernels else "reference")
    if quantiser == "reference" and args.kernel_dtype:
        raise ValueError("--quantiser reference runs no kernel, so it takes no --kernel-dtype")
    kernel_dtype = args.kernel_dtype or ("fp16" if args.dtype == "fp32" else args.dtype)
    if quantiser == "reference":
        executor = kernel_dtype = None
    source = read_text(args.text)
    if not importlib.util.find_spec("transformers"):
        raise ImportError("accuracy needs transformers: pip install 'tileattn[hf]'")
    from transformers import AutoConfig, AutoTokenizer, logging

    from tileattn.hf.layout import latent_dims
    from tileattn_bench.accuracy.measure import Comparison

    if not sys.stderr.isatty():
        logging.disable_progress_bar()
    config = AutoConfig.from_pretrained(args.model)
    formats = choose_formats(args.formats, latent=latent_dims(config) is not None)
    limit = getattr(config.get_text_config(), "max_position_embeddings", None)
    if args.tokens and limit and args.tokens > limit:
        raise ValueError(f"--tokens is {args.tokens:,}, but {args.model} has {limit:,} positions")
    tokenizer = AutoTokenizer.from_pretrained(args.model)
    text = tokenizer.encode(source, verbose=False)[: args.tokens or min(TOKENS, limit or TOKENS)]
    if len(text) < 2:
        raise ValueError(f"the text must have 2 tokens or more, got {len(text)}")
    context, questions = plant(text, partial(tokenizer.encode, add_special_tokens=False), args.facts)

    with running(args.execution) if executor else contextlib.nullcontext():
        comparison = Comparison(args.model, DTYPES[args.dtype], formats, DTYPES.get(kernel_dtype))
        quality = comparison.quality(text)
        recall = comparison.recall(context, questions) if questions else {}
    rows = [{"format": name, **figures, "recall": recall.get(name, [])} for name, figures in quality.items()]

    if args.json:
        setting = {"model": args.model, "dtype": args.dtype, "tokens": len(text), "quantiser": quantiser}
        how = {"executor": executor, "kernel_dtype": kernel_dtype, "fallback": args.execution.fallback}
        print_json({**setting, **how, "formats": rows})
    else:
        notes = ["KL divergence and top-1 agreement are against the unquantised row, averaged over tokens."]
        notes += what_ran(executor, kernel_dtype, args.execution.fallback)
        title = f"{args.model} in {args.dtype}, {len(text):,} tokens"
        print_table([quality_row(row) for row in rows], title=title, notes=notes)
        if questions:
            title = (
                "Recall by a fact's depth in the context: the answer's probability, and whether it is the greedy one"
            )
            print_table([recall_row(row) for row in rows], title=title)
    return 0


def choose_formats(names: list[str] | None, latent: bool) -> dict[str, ComparedFormat]:
    possible = [name for name, each in FORMATS.items() if each.suits_latent or not latent]
    if unsuited := [name for name in names or () if name not in possible]:
        raise ValueError(f"the model has a latent cache, which takes {', '.join(possible)}; got {unsuited[0]}")
    return {name: FORMATS[name] for name in names or possible}


def what_ran(executor: str | None, kernel_dtype: str | None, fallback: str | None) -> list[str]:
    if not executor:
        return [
            "No kernel ran: K and V passed through the reference quantisers, which store the kernels' bytes.",
            "--quantiser kernels runs them, with a GPU or without.",
        ]
    note = f"The cache formats ran on tileattn's pages and its {kernel_dtype} kernels, {PLACES[executor]}."
    return [note, f"{NO_EMULATOR} {fallback}"] if fallback else [note]


def read_text(path: Path | None) -> str:
    try:
        return path.read_text(encoding="utf-8-sig") if path else topics["specialnames"]
    except UnicodeDecodeError as error:
        raise ValueError(f"--text must be UTF-8, and {path} is not: {error}") from None


def quality_row(row: dict[str, Any]) -> dict[str, object]:
    return {
        "format": row["format"],
        "bytes/token": row["bytes_per_token"],
        "KL": f"{row['kl']:.1e}",
        "top-1 agreement": f"{row['top1_agreement']:.1%}",
        "perplexity": f"{row['perplexity']:.3f}",
    }


def recall_row(row: dict[str, Any]) -> dict[str, object]:
    facts = {f"{f['depth']}%": f"{f['probability']:.2f} {'yes' if f['recalled'] else 'no'}" for f in row["recall"]}
    return {"format": row["format"], **facts}
