"""`tileattn profile`."""

import json

import pytest

SHAPE = "--seq 256 --heads 2 --kv-heads 2 --dim 16"
SCORES = 2 * 256 * 256 * 2


def test_naive_attention_holds_two_matrices_of_scores_and_ours_none(command):
    naive, ours = (command(f"profile --json {SHAPE} --impl {name}") for name in ("naive", "tileattn"))
    assert sum(each["bytes_at_peak"] >= SCORES for each in naive["operations"]) == 2
    assert any("softmax" in each["operation"] for each in naive["operations"])
    assert ours["operations"][0]["operation"] == "tileattn::attention" and ours["peak_bytes"] < SCORES / 10


@pytest.mark.parametrize("what", ["--impl sdpa", "backward", "decode --kv-dtype fp8 --step"])
def test_the_table_and_the_trace(command, tmp_path, what):
    assert "held at the peak" in command(f"profile {what} {SHAPE} --trace", tmp_path / "trace.json")
    assert any(
        event.get("name") == "[memory]" for event in json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    )


@pytest.mark.interpreter
def test_what_needs_a_gpu_says_so(command, tmp_path):
    command("profile --snapshot", tmp_path / "memory.pickle", fails="there is no GPU")
    command("profile --seq 1M", fails="too large with no GPU")


@pytest.mark.cuda
def test_the_memory_snapshot(command, tmp_path):
    command(f"profile {SHAPE} --snapshot", tmp_path / "memory.pickle")
    assert b"device_traces" in (tmp_path / "memory.pickle").read_bytes()
