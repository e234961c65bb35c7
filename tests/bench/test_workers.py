import os
import time

import pytest

from bench.worker_jobs import act, cache_keys, compile_bad_kernel
from tileattn_bench.inspect.workers import Failure, Workers


def test_a_worker_is_kept_until_a_job_fails_in_it_and_never_interprets():
    before = dict(os.environ)
    with Workers(1, timeout=120) as workers:
        first, second, fault, third, abort, fourth = (
            outcome for _, outcome in workers.map(act, ["work", "work", "fault", "work", "abort", "work"])
        )
    assert fault == Failure("RuntimeError: CUDA error: an illegal memory access")
    assert abort == Failure("the process died: Aborted")
    assert first == second
    assert len({first[0], third[0], fourth[0], os.getpid()}) == 4
    assert first[1] is False
    assert dict(os.environ) == before


def test_a_hung_job_is_ended():
    with Workers(1, timeout=0.2) as workers:
        assert list(workers.map(act, ["hang"])) == [("hang", Failure("no answer in 0.2 s"))]


def test_the_deadline_ends_a_job_without_an_outcome_and_starts_no_more():
    jobs = iter(["hang", "never"])
    with Workers(1, timeout=120, deadline=time.monotonic() + 0.5) as workers:
        assert list(workers.map(act, jobs)) == list(workers.map(act, jobs)) == []
    assert next(jobs) == "never"


def test_workers_interpret_when_told_to(monkeypatch):
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    with Workers(1, timeout=120, interpret=True) as workers:
        [(_, (_, interprets))] = workers.map(act, ["work"])
    assert interprets and "TRITON_INTERPRET" not in os.environ


def test_jobs_are_drawn_as_workers_come_free_and_leaving_early_stops_them():
    jobs = iter(["work", "hang", "never"])
    with Workers(1, timeout=120) as workers:
        _, (pid, _) = next(workers.map(act, jobs))
    assert next(jobs) == "hang"
    with pytest.raises(ProcessLookupError):
        os.kill(pid, 0)


def test_workers_agree_on_cache_keys_whichever_kernel_they_meet_first():
    keys = []
    for order in 1, -1:
        with Workers(1, timeout=120) as workers:
            keys += [outcome for _, outcome in workers.map(cache_keys, [order])]
    assert keys[0] == keys[1] and len(set(keys[0].values())) == 2


def test_a_compile_error_gives_its_cause_and_line():
    with Workers(1, timeout=120) as workers:
        [(_, failure)] = workers.map(compile_bad_kernel, [None])
    assert "power of 2" in failure.reason
    assert failure.reason.endswith("(in bad_tile, at `return x + tl.arange(0, 24)`)")
