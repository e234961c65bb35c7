"""The whole command against a made-up card."""

import dataclasses
import json
import re
from types import SimpleNamespace

import pytest

from bench import worker_jobs
from bench.made_up_card import FITS, GPU, Card
from tileattn import DecodeConfig, HopperPrefillConfig, PrefillConfig, files
from tileattn.planning import tables
from tileattn.planning.buckets import Format1Bucket
from tileattn_bench.cuda import Timing
from tileattn_bench.inspect.selection import library_choice
from tileattn_bench.inspect.workers import Failure
from tileattn_bench.tune import command, progress, search
from tileattn_bench.tune.trial import Trial
from tileattn_bench.workload import Case

CASE = Case(kernel="decode", batch=32, seq=8192)


@pytest.fixture
def card(tmp_path, monkeypatch):
    return Card(tmp_path / "table.json", monkeypatch)


def test_the_winner_is_ranked_first_drawn_and_then_used_by_the_library(card, capsys, tmp_path):
    assert card.tune() == 0
    out = capsys.readouterr().out
    assert re.search(r"\n +1 +16 +64 +8 +3 .* 512\.00x .*finalist\n", out)
    assert re.search(r"\n +10 .* 1\.00x .*finalist, current\n", out)
    assert re.search(r"\n +64 +4\.00 \.{4} +2\.00 #\.{3} +1\.00 ####\n", out)
    choice = library_choice(CASE, GPU)
    config, source = choice.config, choice.source
    assert (config.block_n, config.num_warps, source) == (64, 8, "tuned")
    assert set(tmp_path.iterdir()) == {card.table, files.lock_path(card.table)}


def test_each_bucket_is_tuned_once_and_has_its_heat_map(card, capsys, tmp_path):
    pytest.importorskip("matplotlib")
    assert card.tune("--seq", "1k", "1000", "4k", "--json", "--plot", str(tmp_path / "heat.svg")) == 0
    out, err = capsys.readouterr()
    assert [result["bucket"]["keys"] for result in json.loads(out)["results"]] == [1024, 4096]
    assert "skipped" in err and "seq 1,000" in err
    assert card.winners() == [(64, 8), (64, 8)]
    assert (tmp_path / "heat.svg").read_text().count("<!-- num_warps -->") == 2


def test_the_final_overrules_a_lucky_timing_and_goes_in_turns(card):
    def lucky(job):
        first = job.seconds == search.FIRST_SECONDS and (job.config.block_n, job.config.num_warps) == (16, 2)
        return Timing(1e-9, 0.0) if first else card.usual(job.config)

    card.time = lucky
    card.tune()
    final = [job.config for job in card.measured if job.seconds == search.FINAL_SECONDS]
    assert len(set(final[:6])) == 6 and final == final[:6] * search.FINAL_ROUNDS
    assert card.winners() == [(64, 8)]


def test_configs_that_fail_at_any_step_are_listed_and_never_win(card, capsys):
    def compiled(config):
        too_large = [dataclasses.replace(FITS, blocks_per_sm=0, limited_by="shared memory")]
        return {(64, 8): Failure("no layout"), (32, 8): too_large}.get((config.block_n, config.num_warps), [FITS])

    def timed(job):
        key = job.config.block_n, job.config.num_warps, job.config.num_stages, job.seconds
        failures = {(64, 4, 3, search.FIRST_SECONDS): "wrong result", (64, 2, 3, search.FINAL_SECONDS): "late fault"}
        return Failure(failures[key]) if key in failures else card.usual(job.config)

    card.compile, card.time = compiled, timed
    assert card.tune("--json") == 0
    [result] = json.loads(capsys.readouterr().out)["results"]
    reasons = {"does not compile: no layout", "does not fit shared memory", "wrong result", "late fault"}
    assert {trial["dropped"] for trial in result["dropped"]} == reasons
    assert card.winners() in ([(32, 4)], [(16, 8)])


def test_a_shape_with_no_winner_fails_the_command_and_spares_the_others(card, capsys):
    card.prepare = lambda case: Failure("out of memory") if case.batch == 256 else None
    assert card.tune("--batch", "256", "1") == 1
    assert re.search("tileattn tune: decode: batch 256.*cannot make the inputs: out of memory", capsys.readouterr().err)
    assert card.winners() == [(64, 8)]
    card.time = lambda job: Failure("wrong result")
    assert card.tune("--batch", "1") == 1
    assert "every config failed; the current one: wrong result" in capsys.readouterr().err
    assert card.winners() == [(64, 8)]


def test_a_short_budget_keeps_the_best_so_far_and_the_next_run_goes_on(card, capsys):
    assert card.tune("--budget", "10") == 0
    before = card.first_timings()
    assert 1 < len(before) < 10 and len(card.winners()) == 1
    assert "budget ran out" in capsys.readouterr().out
    assert card.tune() == 0
    assert len(before + card.first_timings()) == len(set(before + card.first_timings())) == 10
    assert card.winners() == [(64, 8)]


@pytest.mark.parametrize(("change", "repeated"), [(None, 0), ("--fresh", 4), ("source", 4), ("card", 4)])
def test_an_interrupted_run_resumes_unless_its_timings_no_longer_hold(card, monkeypatch, change, repeated):
    def interrupted(job):
        if len(card.measured) > 4:
            raise KeyboardInterrupt
        return card.usual(job.config)

    card.time = interrupted
    assert card.tune() == 130
    card.time = lambda job: card.usual(job.config)
    if change == "source":
        monkeypatch.setattr(progress, "source_digest", lambda: "edited")
    if change == "card":
        card.table.unlink()
        monkeypatch.setattr(command, "_card", lambda: GPU._replace(name="Other GPU"))
    assert card.tune(*[change] * (change == "--fresh")) == 0
    assert len(card.first_timings()) == 6 + repeated
    assert card.winners() == [(64, 8)]


@pytest.mark.parametrize(
    ("name", "cause"), [("table.json", "table.json is damaged"), ("table.json.progress", "progress.*--fresh")]
)
def test_a_damaged_file_is_named_and_kept(card, capsys, tmp_path, name, cause):
    (tmp_path / name).write_text("{")
    assert card.tune() == 1
    assert re.search(cause, capsys.readouterr().err)
    assert (tmp_path / name).read_text() == "{" and not card.measured


@pytest.mark.parametrize("fresh", [False, True])
@pytest.mark.parametrize("other_case", [CASE, dataclasses.replace(CASE, batch=1)], ids=["same case", "other case"])
def test_two_runs_on_one_table_keep_each_others_progress(tmp_path, other_case, fresh):
    def start(**options):
        return progress.Progress(tmp_path / "table.json", GPU.name, **options)

    def stored_seconds():
        return [start().trials(case, [config])[0].seconds for case, config in work]

    work = (CASE, DecodeConfig(block_n=16)), (other_case, DecodeConfig(block_n=32))
    runs = start(fresh=fresh), start(fresh=fresh)
    trials = [run.trials(case, [config])[0] for run, (case, config) in zip(runs, work, strict=True)]
    for run, trial, seconds in zip(runs, trials, (1.0, 2.0), strict=True):
        trial.seconds = seconds
        run.save()
    assert stored_seconds() == [1.0, 2.0]
    runs[0].forget([CASE])
    assert stored_seconds() == [None, 2.0]
    runs[1].save()
    assert stored_seconds() == [None, 2.0]
    runs[1].forget([other_case])
    assert not runs[1].path.exists()


def test_fresh_starts_over_only_the_shapes_asked_for_and_replaces_a_damaged_file(card, tmp_path):
    (tmp_path / "table.json.progress").write_text("{")
    assert card.tune("--budget", "10", "--fresh") == 0
    before = card.first_timings()
    assert card.tune("--batch", "1", "--fresh") == 0
    assert card.tune() == 0
    assert before and len(before + card.first_timings()) == 10


def test_a_narrow_grid_cannot_replace_a_better_entry_of_a_named_table(card, monkeypatch, capsys):
    monkeypatch.setenv("TILEATTN_TUNED", "off")
    card.tune("--table", str(card.table))
    card.tune("--table", str(card.table), "--config", "block_n=16")
    assert card.winners() == [(64, 8)]
    assert f"TILEATTN_TUNED={card.table}" in capsys.readouterr().out


def test_real_workers_outlive_a_fault_and_a_crash(monkeypatch):
    monkeypatch.setattr(search, "prepare", worker_jobs.nothing)
    monkeypatch.setattr(search, "measure", worker_jobs.measure_with_faults)
    current = library_choice(CASE, GPU).config
    trials = [Trial(dataclasses.replace(current, block_n=size)) for size in (16, 32, 64, 128)]
    compilers = SimpleNamespace(map=lambda function, jobs: ((job, [FITS]) for job in jobs))
    winner = search.Search(CASE, GPU, trials).run(compilers, budget=600)
    assert winner.block_n == 64
    assert [bool(trial.dropped) for trial in trials] == [False, True, False, True]


def test_a_shape_between_two_tuned_ones_takes_the_nearer_winner(card):
    card.tune("--seq", "1k")
    card.time = lambda job: Timing(1e-6 * job.config.block_n * job.config.num_warps, 0.01)
    card.tune("--seq", "32k")
    choices = [library_choice(dataclasses.replace(CASE, seq=seq), GPU) for seq in (3000, 10_000)]
    assert [(each.config.block_n, each.source) for each in choices] == [(64, "tuned"), (16, "tuned")]


@pytest.mark.parametrize(("hopper_seconds", "outcome"), [(1e-9, "stays"), (1.0, "gives way")])
def test_another_kernel_must_beat_the_one_that_the_library_runs(card, capsys, hopper_seconds, outcome):
    def timed(job):
        return Timing(hopper_seconds, 0.0) if isinstance(job.config, HopperPrefillConfig) else card.usual(job.config)

    card.time = timed
    assert card.tune("--budget", "1", kernel="prefill") == 0  # even with no time to spare
    assert re.search(f"The hopper_prefill kernel, .* us and {outcome}", capsys.readouterr().out)
    [winner] = card.entries().values()
    assert type(winner) is (HopperPrefillConfig if outcome == "stays" else PrefillConfig)


def test_an_entry_of_format_1_competes_stays_and_does_not_keep_the_hopper_kernel_from_being_tried(card):
    old = {Format1Bucket("prefill", "bfloat16", "bfloat16", 128, False, True, 32768, 8192, 16): PrefillConfig()}
    tables.update_table(card.table, GPU.name, old)
    assert card.tune(kernel="prefill", grid=[]) == 0
    assert PrefillConfig() in card.first_timings() and old.items() < card.entries().items()
    assert library_choice(Case(batch=2, seq=8192), GPU).config == HopperPrefillConfig(num_stages=3)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (["--arch", "80"], "is sm_90"),
        (["--gpu", "A100"], "times the GPU here"),
        (["--config", "block_n=48"], "block_n must be"),
        (["--dim", "12"], "dim must be"),
    ],
)
def test_bad_options_touch_no_file(card, capsys, tmp_path, options, cause):
    assert card.tune(*options) == 1
    assert cause in capsys.readouterr().err and not list(tmp_path.iterdir())


def test_each_kind_of_cache_has_an_entry_of_its_own(card):
    kinds = {
        "--v-dim 64": {"v_dim": 64},
        "--kv-dtype int4": {"kv_dtype": "int4"},
        "--kv-dtype int8 --v-dtype int4": {"kv_dtype": "int8", "v_dtype": "int4"},
        "--latent --dim 128 --v-dim 64": {"latent": True, "v_dim": 64, "kv_heads": 1, "page_size": 64},
        "--top-k 8k": {"top_k": 8192},
    }
    for count, (options, fields) in enumerate(kinds.items(), 1):
        case = dataclasses.replace(CASE, **fields)
        assert count == 1 or library_choice(case, GPU).source == "default"
        assert card.tune(*options.split(), grid=["--config", "block_n=32,64"]) == 0
        assert len(card.entries()) == count and library_choice(case, GPU).source == "tuned"
    assert library_choice(dataclasses.replace(case, seq=2**20), GPU).source == "tuned"  # top_k counts, not the context
    assert library_choice(CASE, GPU).source == "default"
