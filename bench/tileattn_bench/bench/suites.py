"""The cases of each table: the defaults, overridden by the user's options."""

import functools
import itertools
from typing import Any

from tileattn_bench.workload import Case
from tileattn_bench.workload.case import LATENT, MAKE_PAGED
from tileattn_bench.workload.options import with_given

Fields = dict[str, Any]

K = 1024
CACHES = (None, "fp8", "int8")
PAGED_ONLY = (*MAKE_PAGED, "lengths", "page_size", "layout", "scales", "rotate", "step")
SMALL_HEADS = {"heads": 4, "kv_heads": 1}  # one of Llama 8B's eight groups
MAX_CASES = 1000


def sweep(kernel: str, **axes: Any) -> list[Fields]:
    """Return every combination of the axes' values. An axis is a list, a tuple or a single value."""
    lists = [values if isinstance(values, list | tuple) else [values] for values in axes.values()]
    combinations = list(itertools.islice(itertools.product(*lists), MAX_CASES + 1))
    if len(combinations) > MAX_CASES:
        raise ValueError(f"the shape options may span at most {MAX_CASES:,} cases")
    return [{"kernel": kernel} | dict(zip(axes, values, strict=True)) for values in combinations]


ON_GPU = {
    "memory": [
        *sweep("prefill", seq=[512, K, 2 * K, 4 * K, 8 * K, 16 * K, 32 * K]),
        *sweep("backward", seq=[K, 4 * K, 16 * K]),
        *sweep("decode", seq=[16 * K, 128 * K], kv_dtype=CACHES),
    ],
    "bandwidth": [
        *sweep("decode", batch=64, seq=8 * K, lengths=["even", "ragged"], kv_dtype=CACHES),
        *sweep("decode", batch=64, seq=8 * K, kv_dtype="fp8", step=True),
        *sweep("decode", batch=1, seq=128 * K, kv_dtype=CACHES),
        *sweep("decode", batch=256, seq=128 * K, lengths="skewed"),
        *sweep("decode", batch=8, seq=2 * K),
    ],
    "prefill": sweep("prefill", seq=[128, 256, 512, K, 2 * K, 4 * K, 8 * K, 16 * K]),
    "backward": sweep("backward", seq=[K, 4 * K, 16 * K]),
}


def _on_cpu(decode_seq: int) -> dict[str, list[Fields]]:
    decode = functools.partial(sweep, "decode", **SMALL_HEADS)
    return {
        "memory": [
            *sweep("prefill", seq=[256, 512, K, 2 * K], **SMALL_HEADS),
            *sweep("backward", seq=[256, 512], **SMALL_HEADS),
            *decode(seq=[decode_seq, 4 * decode_seq], kv_dtype=CACHES),
        ],
        "bandwidth": [
            *decode(batch=4, seq=decode_seq, lengths=["even", "ragged"], kv_dtype=CACHES),
            *decode(batch=4, seq=decode_seq, kv_dtype="fp8", step=True),
            *decode(batch=8, seq=4 * decode_seq, lengths="skewed"),
        ],
        "prefill": sweep("prefill", seq=[128, 256, 512, K], **SMALL_HEADS),
        "backward": sweep("backward", seq=[128, 256], **SMALL_HEADS),
    }


INTERPRETED = _on_cpu(decode_seq=K)
EMULATED = _on_cpu(decode_seq=16 * K)  # long enough to give some keys to every program on a whole GPU

# Other head dims and kinds of cache. A shape option would overwrite what they are there for, so it leaves them out.
MLA: Fields = LATENT | {"latent": True}
UNEQUAL_DIMS = {"dim": 192, "v_dim": 128}  # DeepSeek's, in training and prefill
FURTHER_ON_GPU = {
    "memory": [
        *sweep("decode", seq=128 * K, kv_dtype=["int8", "int4"], v_dtype="int4"),
        *sweep("decode", seq=128 * K, heads=16, kv_dtype=[None, "fp8"], **MLA),
        *sweep("decode", seq=[16 * K, 128 * K], heads=16, top_k=2 * K, **MLA),
    ],
    "bandwidth": [
        *sweep("decode", batch=64, seq=8 * K, kv_dtype=["int8", "int4"], v_dtype="int4"),
        *sweep("decode", batch=64, seq=8 * K, **UNEQUAL_DIMS),
        *sweep("decode", batch=16, seq=8 * K, dim=512),
        *sweep("decode", batch=128, seq=8 * K, heads=[16, 64, 128], kv_dtype=[None, "fp8"], **MLA),
        *sweep("decode", batch=64, seq=8 * K, top_k=2 * K),
        *sweep("decode", batch=128, seq=8 * K, heads=128, top_k=2 * K, **MLA),
    ],
    "prefill": [
        *sweep("prefill", seq=4 * K, **UNEQUAL_DIMS),
        *sweep("prefill", seq=4 * K, dim=512),
        *sweep("prefill", seq=8 * K, q_len=K, heads=128, top_k=2 * K, **MLA),
    ],
    "backward": [*sweep("backward", seq=4 * K, **UNEQUAL_DIMS), *sweep("backward", seq=K, dim=512)],
}
FURTHER_ON_CPU = {  # one of each kind, since each is a compilation
    "bandwidth": [
        *sweep("decode", batch=2, seq=K, kv_dtype="int8", v_dtype="int4", **SMALL_HEADS),
        *sweep("decode", batch=2, seq=256, heads=16, **MLA),
        *sweep("decode", batch=2, seq=K, top_k=256, **SMALL_HEADS),
    ],
    "prefill": sweep("prefill", seq=128, **UNEQUAL_DIMS, **SMALL_HEADS),
}


def choose_cases(tables: list[str], given: Fields, *, on_gpu: bool, emulated: bool = False) -> dict[str, list[Case]]:
    """Return each table's cases.

    Cache options apply to the decode cases, and to the prefill table if it is the only table. A pattern leaves out the
    cases of the kernels that it is not for, and a latent cache leaves out the dense cases.
    """
    chosen = {}
    for table in tables:
        cases: list[Case] = []
        for options in sweep("", **given):
            defaults = (ON_GPU if on_gpu else EMULATED if emulated else INTERPRETED)[table]
            if pattern := options.get("pattern"):
                defaults = [each for each in defaults if (each["kernel"] == "decode") == (pattern == "tree")]
            cases += _overlay(defaults, options, all_paged=len(tables) == 1 and table != "memory") if defaults else []
        if not given:
            cases += [Case(**each) for each in (FURTHER_ON_GPU if on_gpu else FURTHER_ON_CPU).get(table, ())]
        chosen[table] = list(dict.fromkeys(cases))
    if not any(chosen.values()) and not given.get("latent"):
        raise ValueError(
            "the pattern tree needs a table with decode, and the other patterns one with prefill or backward"
        )
    unused = [name for name in PAGED_ONLY if name in given]
    if unused and not any(case.paged for cases in chosen.values() for case in cases):
        raise ValueError(f"{unused[0]} needs a paged cache: a table with decode, or prefill alone with --kv-dtype")
    return chosen


def _overlay(defaults: list[Fields], options: Fields, *, all_paged: bool) -> list[Case]:
    """Apply `options` to each default case.

    A case that they make invalid, such as one with seq under q_len, is dropped. It is an error if none is left.
    """
    cases, errors = [], []
    for default in defaults:
        paged = all_paged or default["kernel"] == "decode"
        if options.get("latent") and not paged:  # Its dims would not suit a dense call.
            continue
        fields = with_given(
            default, {name: value for name, value in options.items() if paged or name not in PAGED_ONLY}
        )
        if fields.get("kv_dtype") == fields.get("dtype", Case.dtype) and default["kernel"] == "decode":
            del fields["kv_dtype"]  # Equal cases must have equal fields, or `compare` would not match them.
        try:
            cases.append(Case(**fields | {"kernel": default["kernel"]}))
        except ValueError as error:
            errors.append(error)
    if errors and not cases:
        raise errors[-1]
    return cases
