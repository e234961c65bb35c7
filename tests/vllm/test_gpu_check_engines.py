"""The engines of gpu-check's stage `vllm`, at a size that a CPU can run."""

import pytest

from support.vllm_engine import ENGINE, TINY
from tileattn.vllm.attention import Attention
from tileattn_bench.gpu_check import vllm_engine

pytestmark = pytest.mark.slow
IN_FP16 = ENGINE | {"dtype": "float16", "max_model_len": 80}


def test_the_right_results_pass_and_wrong_ones_do_not(monkeypatch):
    assert vllm_engine.accuracy([40, 3], IN_FP16) < vllm_engine.MAX_ERROR / 4
    options = Attention._options
    monkeypatch.setattr(Attention, "_options", lambda *args: options(*args) | {"window": (38, 0)})
    with pytest.raises(ArithmeticError, match="off by"):
        vllm_engine.accuracy([40, 3], IN_FP16)


def test_decode_is_timed_on_cached_prompts(monkeypatch, steps):
    monkeypatch.setattr(vllm_engine, "DECODED", 6)
    rates = vllm_engine.rates(TINY, {"2 x 20": [2, 20]}, ENGINE)
    assert list(rates) == ["prefill, 2 x 20", "decode, 2 x 20"]
    assert steps[-8:] == [[(4, 20)] * 2, *([(1, keys)] * 2 for keys in range(21, 27)), [(4, 20)] * 2]
