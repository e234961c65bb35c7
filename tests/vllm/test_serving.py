"""A published model, the HTTP server, and two workers."""

import json
import socket
import sys
import time
import urllib.error
import urllib.request
from pathlib import Path

import pytest
import torch
import transformers
import vllm

from support.hf import real_model_folder
from support.vllm_engine import ENGINE, PROMPTS, assert_matches, engine, generate, tiny_model
from tileattn_bench.gpu_check.process_tree import ProcessTree

STORY = "Once upon a time, in a small village by the sea, there lived an old fisherman who had three daughters. "
START_SECONDS = 300


def greedy(model, prompt, tokens):
    ids = torch.tensor([prompt])
    settings = {"do_sample": False, "max_new_tokens": tokens, "eos_token_id": None}
    return model.generate(ids, attention_mask=torch.ones_like(ids), **settings)[0, len(prompt) :].tolist()


def test_smollm2_gives_the_greedy_tokens_of_transformers():
    folder, prompts = (
        real_model_folder(),
        ["The capital of France is", STORY + "The eldest", STORY + "Every morning he"],
    )
    with engine(folder, kv_cache_memory_bytes=32 << 20) as llm:
        results = llm.generate(prompts, vllm.SamplingParams(temperature=0, max_tokens=3, ignore_eos=True))
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    assert [list(each.outputs[0].token_ids) for each in results] == [
        greedy(model, each.prompt_token_ids, 3) for each in results
    ]
    assert "Paris" in results[0].outputs[0].text and results[2].num_cached_tokens == 16


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def post_when_up(server, url, body):
    request = urllib.request.Request(url, json.dumps(body).encode(), {"Content-Type": "application/json"})
    without_proxy, deadline = urllib.request.build_opener(urllib.request.ProxyHandler({})), time.time() + START_SECONDS
    while server.wait(1) is None and time.time() < deadline:
        try:
            return json.load(without_proxy.open(request, timeout=START_SECONDS))
        except urllib.error.URLError as error:
            if not isinstance(error.reason, ConnectionRefusedError):
                raise
    pytest.fail("the server did not start")


def test_vllm_serve_answers_over_http(tmp_path):
    model, port = tiny_model(tmp_path, "llama"), free_port()
    command = [Path(sys.executable).with_name("vllm"), "serve", tmp_path, "--host", "127.0.0.1", "--port", port]
    for name, value in ENGINE.items():
        text = json.dumps(value) if isinstance(value, dict) else value
        command.append(f"--{name.replace('_', '-')}" + ("" if value is True else f"={text}"))
    body = {"prompt": PROMPTS[1], "max_tokens": 4, "temperature": 0, "ignore_eos": True, "return_token_ids": True}
    with ProcessTree(command) as server:
        answer = post_when_up(server, f"http://127.0.0.1:{port}/v1/completions", body)
    assert answer["choices"][0]["token_ids"] == greedy(model, PROMPTS[1], 4)


@pytest.mark.slow
@pytest.mark.parametrize("split", ["tensor_parallel_size", "pipeline_parallel_size"])
def test_two_workers(tmp_path, split):
    model = tiny_model(tmp_path, "llama")
    with engine(tmp_path, **{split: 2}) as llm:
        assert_matches(model, generate(llm))
