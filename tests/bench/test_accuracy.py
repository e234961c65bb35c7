"""`tileattn bench accuracy`, on a real model."""

import pytest

from support.hf import real_model_folder


def test_the_best_int8_form_costs_less_than_kl_3e_4(command):
    result = command("bench accuracy --json --facts 0 --formats int8-rotate-offset --model", real_model_folder())
    plain, best = result["formats"]
    assert result["tokens"] == 2048 and plain["kl"] == 0 < best["kl"] <= 3e-4
    assert best["bytes_per_token"] == 30 * 3 * 2 * (64 + 4)
    assert best["perplexity"] == pytest.approx(plain["perplexity"], rel=0.005)


def test_recall_on_a_text_of_ones_own(command, tmp_path):
    (tmp_path / "text.txt").write_text("The café opens at nine and shuts at five.\n" * 20, "utf-8-sig", newline="\r\n")
    options = "--facts 2 --formats fp8 --quantiser reference --text"
    text = command(f"bench accuracy --model {real_model_folder()} {options}", tmp_path / "text.txt")
    assert "No kernel ran" in text and "25%" in text and "75%" in text and "yes" in text


def test_bad_input(command, tmp_path):
    (tmp_path / "text.txt").write_bytes(b"caf\xe9")
    command("bench accuracy --model unused --text", tmp_path / "text.txt", fails="text.txt is not")
    command("bench accuracy --tokens 1M --model", real_model_folder(), fails="8,192 positions")
