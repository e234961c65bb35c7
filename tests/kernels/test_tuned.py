import json
import os
import re
from pathlib import Path

import pytest

from tileattn import files, tuned
from tileattn.config import BackwardConfig, Bucket, Choice, DecodeConfig, PrefillConfig
from tileattn.gpu import ARCHITECTURES

FORMAT_1 = Path(__file__).parent / "data" / "table-format-1.json"  # never regenerated: users keep such files
GPU = ARCHITECTURES[90]._replace(name="Example GPU")
DECODE = Bucket("decode", "bfloat16", "int8", 128, True, True, 4, 8192, 256)
PREFILL = Bucket("prefill", "float16", "float16", 64, False, True, 16384, 4096, 8)
BACKWARD = PREFILL._replace(kernel="backward")
KEPT = {
    BACKWARD: BackwardConfig(block_m=128, block_n=64, num_warps=8, num_stages=3, tma=False),
    DECODE: DecodeConfig(block_m=16, block_n=128, num_warps=4, num_stages=5, programs_per_sm=3, num_splits=0),
    PREFILL: PrefillConfig(block_m=128, block_n=128, num_warps=8, num_stages=3, tma=True),
}


@pytest.fixture(autouse=True)
def fresh_process(tmp_path, monkeypatch):
    monkeypatch.delenv("TILEATTN_TUNED", raising=False)
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path / "config"))
    monkeypatch.setattr(tuned, "SHIPPED", tmp_path / "shipped")
    yield
    tuned._choices.cache_clear()
    tuned._tables.cache_clear()


@pytest.mark.parametrize(("mark", "newline"), [(b"", b"\n"), (b"\xef\xbb\xbf", b"\r\n")])
def test_format_1_is_read_however_an_editor_saved_it(tmp_path, mark, newline):
    path = tmp_path / "table.json"
    path.write_bytes(mark + FORMAT_1.read_bytes().replace(b"\n", newline))
    assert tuned.read_table(path) == (GPU.name, KEPT)


def test_the_users_entry_comes_before_the_shipped_one(tmp_path, monkeypatch):
    assert tuned.tuned_choices(DECODE, GPU) == ()
    tuned.update_table(tmp_path / "shipped" / "example-gpu.json", GPU.name, KEPT)
    tuned.update_table(tmp_path / "config" / "tileattn" / "example-gpu.json", GPU.name, {DECODE: DecodeConfig()})
    assert tuned.tuned_choices(DECODE, GPU) == (
        Choice(DecodeConfig(), "tuned", DECODE),
        Choice(KEPT[DECODE], "shipped", DECODE),
    )
    assert tuned.tuned_choices(PREFILL, GPU) == (Choice(KEPT[PREFILL], "shipped", PREFILL),)
    assert tuned.tuned_choices(DECODE._replace(keys=512), GPU) == ()
    assert tuned.tuned_choices(DECODE, ARCHITECTURES[80]) == ()
    monkeypatch.setenv("TILEATTN_TUNED", "off")
    assert tuned.tuned_choices(DECODE, GPU) == ()


def test_a_named_table_serves_its_own_gpu_only(monkeypatch):
    monkeypatch.setenv("TILEATTN_TUNED", str(FORMAT_1))
    assert tuned.tuned_choices(DECODE, GPU) == (Choice(KEPT[DECODE], "tuned", DECODE),)
    with pytest.warns(UserWarning, match="tuned on Example GPU and is not used on NVIDIA A100"):
        assert tuned.tuned_choices(DECODE, ARCHITECTURES[80]) == ()


def test_a_named_table_must_exist(tmp_path, monkeypatch):
    monkeypatch.setenv("TILEATTN_TUNED", str(tmp_path / "typo.json"))
    with pytest.raises(ValueError, match="TILEATTN_TUNED.*typo.json"):
        tuned.tuned_choices(DECODE, GPU)


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ("]", "", "damaged"),
        ('"format": 1', '"format": 2', "format 2.*newer tileattn"),
        ("tuned table", "benchmark", "not a tuned table"),
        ('"gpu"', '"card"', '"gpu"'),
        ('"entries"', '"rows"', "'entries' is missing"),
        ('"block_n": 128', '"block_n": 100', "block_n must be one of.*100"),
        ('"num_warps"', '"warps"', "warps"),
        ('"keys": 8192', '"keys": "8k"', "keys must be of type int, got '8k'"),
        ('"decode"', '"encode"', "kernel must be one of.*encode"),
    ],
)
def test_a_damaged_table_is_named_and_never_overwritten(tmp_path, old, new, cause):
    path = tmp_path / "table.json"
    path.write_text(damaged := FORMAT_1.read_text().replace(old, new))
    with pytest.raises(ValueError, match=f"{re.escape(str(path))}.*{cause}"):
        tuned.update_table(path, GPU.name, {DECODE: DecodeConfig()})
    assert path.read_text() == damaged


def test_an_update_keeps_the_other_entries_and_refuses_another_gpu(tmp_path):
    path = tmp_path / "table.json"
    path.write_bytes(FORMAT_1.read_bytes())
    tuned.update_table(path, GPU.name, {DECODE: DecodeConfig()})
    with pytest.raises(ValueError, match="table of Example GPU, not of Other GPU"):
        tuned.update_table(path, "Other GPU", {PREFILL: PrefillConfig()})
    assert tuned.read_table(path).configs == KEPT | {DECODE: DecodeConfig()}
    assert json.loads(path.read_text())["versions"] == files.library_versions()


def test_an_interrupted_write_loses_nothing(tmp_path, monkeypatch):
    def interrupt(descriptor):
        raise KeyboardInterrupt

    path = tmp_path / "kept.txt"
    path.write_text("old")
    monkeypatch.setattr(os, "fsync", interrupt)
    with pytest.raises(KeyboardInterrupt):
        files.write_atomically(path, "new")
    assert {file.name: file.read_text() for file in tmp_path.iterdir()} == {"kept.txt": "old"}
