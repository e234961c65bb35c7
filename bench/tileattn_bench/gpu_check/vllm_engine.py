"""Runs one vLLM engine on a random model, and so needs no download: python -m THIS_MODULE REQUEST_FILE

The file holds a function's name and its arguments as JSON, and is replaced by the result.
"""

import contextlib
import json
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import transformers
import triton
import vllm

import tileattn_vllm_plugin

DECODED = 128  # tokens of each request that a decode rate is timed on
TINY = {"vocab_size": 256, "hidden_size": 256, "intermediate_size": 256, "num_hidden_layers": 2, "head_dim": 128}
TINY |= {"num_attention_heads": 4, "num_key_value_heads": 2}
# The error of the log-probabilities, relative to their spread: what fp16 costs the whole model, with room to spare.
MAX_ERROR = 0.02


def rates(model: dict[str, Any], cases: dict[str, list[int]], settings: dict[str, Any]) -> dict[str, float]:
    """Return the prefill and the decode rate of each (requests, prompt tokens), in tokens per second."""
    config, found = transformers.LlamaConfig(architectures=["LlamaForCausalLM"], **model), {}
    with tempfile.TemporaryDirectory() as folder:
        config.save_pretrained(folder)
        with _engine(folder, load_format="dummy", **settings) as llm:
            for name, (requests, length) in cases.items():
                _seconds(llm, _prompts([min(length, 1024)] * requests, config.vocab_size), 8)
                prompts = _prompts([length] * requests, config.vocab_size)
                found[f"prefill, {name}"] = requests * length / _seconds(llm, prompts, 1)
                # The prompts are now in the prefix cache. What it takes to find them there is timed apart.
                decoding = _seconds(llm, prompts, 1 + DECODED) - _seconds(llm, prompts, 1)
                found[f"decode, {name}"] = requests * DECODED / decoding
    return found


def accuracy(lengths: list[int], settings: dict[str, Any]) -> float:
    """Return the error against transformers in fp32. Requests end one by one, so most batches are padded."""
    config = transformers.LlamaConfig(**TINY, initializer_range=0.08, max_position_embeddings=2 * max(lengths))
    model, prompts = transformers.LlamaForCausalLM(config).eval(), _prompts(lengths, config.vocab_size)
    sampling = [_greedy(2 + 2 * place, logprobs=-1) for place in range(len(prompts))]
    with tempfile.TemporaryDirectory() as folder:
        model.save_pretrained(folder)
        with _engine(folder, max_logprobs=-1, **settings) as llm:
            outputs = [each.outputs[0] for each in llm.generate(prompts, sampling, use_tqdm=False)]
    ours, theirs = [], []
    for prompt, output in zip(prompts, outputs, strict=True):
        ours += [[step[token].logprob for token in range(config.vocab_size)] for step in output.logprobs]
        with torch.no_grad():
            logits = model(torch.tensor([prompt["prompt_token_ids"] + list(output.token_ids)[:-1]])).logits
        theirs.append(logits[0, -len(output.token_ids) :].log_softmax(-1))
    exact = torch.cat(theirs)
    error = float((torch.tensor(ours) - exact).norm() / (exact - exact.mean(-1, keepdim=True)).norm())
    if not error < MAX_ERROR:
        raise ArithmeticError(f"the log-probabilities are off by {error:.3g}, and {MAX_ERROR} is allowed")
    return error


@contextlib.contextmanager
def _engine(folder: str, **settings: Any) -> Iterator[Any]:
    """Fail if one of our kernels is compiled after the engine has started."""
    tileattn_vllm_plugin.register()  # A checkout that is not installed has no entry point.
    llm, late = vllm.LLM(folder, skip_tokenizer_init=True, **settings), []
    with triton.knobs.runtime.scope():
        triton.knobs.runtime.jit_post_compile_hook = lambda *, fn, **_: late.append(f"{fn.module}.{fn.name}")
        yield llm
    llm.llm_engine.engine_core.shutdown()
    if ours := [name for name in late if name.startswith("tileattn.")]:
        raise RuntimeError(f"compiled while serving: {', '.join(ours)}")


def _prompts(lengths: list[int], vocabulary: int) -> list[dict[str, list[int]]]:
    return [{"prompt_token_ids": torch.randint(vocabulary, (length,)).tolist()} for length in lengths]


def _greedy(tokens: int, **options: Any) -> Any:
    return vllm.SamplingParams(temperature=0, max_tokens=tokens, ignore_eos=True, detokenize=False, **options)


def _seconds(llm: Any, prompts: list[dict[str, list[int]]], tokens: int) -> float:
    start = time.perf_counter()
    llm.generate(prompts, _greedy(tokens), use_tqdm=False)
    return time.perf_counter() - start


if __name__ == "__main__":
    path = Path(sys.argv[1])
    function, *arguments = json.loads(path.read_text())
    path.write_text(json.dumps({"rates": rates, "accuracy": accuracy}[function](*arguments)))  # type: ignore[operator]
