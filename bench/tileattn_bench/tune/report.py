"""What tune prints of a search: tables for people, and JSON."""

import dataclasses
from collections import Counter
from typing import Any

from tileattn.formats import INT4
from tileattn.planning.buckets import Bucket
from tileattn.planning.registry import kernel_of
from tileattn.runtime.gpu import KIB
from tileattn_bench.inspect.prediction import ranked_by
from tileattn_bench.output import print_table
from tileattn_bench.tune import heat_map
from tileattn_bench.tune.agreement import agreement_of
from tileattn_bench.tune.search import Search
from tileattn_bench.tune.trial import Trial, by_model, by_time
from tileattn_bench.workload import format_config
from tileattn_bench.workload.configs import config_json

SHOWN = 10


def show(search: Search) -> None:
    """Print the configs in the order of their times, or if none was timed, in the model's."""
    timed, modelled, current = by_time(search.trials), by_model(search.trials), search.trials[0]
    title = (
        f"{search.case}\n{len(search.trials)} configs for {search.gpu.name}; current: {format_config(current.config)}"
    )
    if modelled and not timed:
        title += f"\nRanked by {ranked_by([trial.prediction for trial in modelled])}. Nothing was timed."
    rows = [
        {"rank": rank, **dataclasses.asdict(trial.config)}
        | (_measured(trial, current) if timed else _modelled(trial))
        | _compiled(trial, current)
        for rank, trial in enumerate(timed or modelled, 1)
        if rank <= SHOWN or trial is current
    ]
    print_table(rows, title=title, notes=_notes(search))
    if heat := heat_map.heat_map(search.trials):
        heat_map.show(heat)


def _measured(trial: Trial, current: Trial) -> dict[str, Any]:
    assert trial.seconds
    return {
        "time us": trial.seconds * 1e6,
        "spread": f"{trial.spread:.1%}",
        "speed-up": current.seconds and f"{current.seconds / trial.seconds:.2f}x",
        "modelled us": trial.modelled_us,
    }


def _modelled(trial: Trial) -> dict[str, Any]:
    assert trial.prediction
    call = trial.prediction
    times = {"modelled us": call.modelled_us, "limit": call.limit} if call.modelled_us else {}
    return times | {f"instr/{call.unit}": call.per_unit}


def _compiled(trial: Trial, current: Trial) -> dict[str, Any]:
    return {
        "registers": trial.registers,
        "spills": trial.spills,
        "shared KiB": trial.shared_bytes and f"{trial.shared_bytes / KIB:.1f}",
        "note": ", ".join(["finalist"] * trial.finalist + ["current"] * (trial is current)),
    }


def _notes(search: Search) -> list[str]:
    trials, timed = search.trials, by_time(search.trials)
    dropped = Counter(trial.dropped for trial in trials if trial.dropped)
    notes = [f"{count} dropped: {reason}" for reason, count in dropped.most_common()]
    if left := sum(trial.waiting and bool(timed or not trial.compiled) for trial in trials):
        notes.append(f"{left} not {'timed' if timed else 'compiled'}")
    if trials[0].dropped:
        notes.append(f"The current config was dropped: {trials[0].dropped}")
    reasons = dict.fromkeys(trial.prediction.why_not for trial in by_model(trials) if trial.prediction)
    notes += [f"No modelled time: {reason}" for reason in reasons if reason]
    if failed := sum(trial.compiled and not trial.prediction and not trial.dropped for trial in trials):
        notes.append(f"The model failed on {failed}")
    if agreement := agreement_of(trials):
        notes.append(f"The model against the timings: {agreement}")
    if search.rival and not search.rival.waiting:
        notes.append(_about_rival(search.rival, by_time(search.everyone)))
    return notes


def _about_rival(rival: Trial, timed: list[Trial]) -> str:
    name = f"The {kernel_of(rival.config).name} kernel, which the library ran for this shape,"
    if rival.dropped or not rival.seconds:
        return f"{name} was dropped: {rival.dropped}"
    return f"{name} takes {rival.seconds * 1e6:,.1f} us and {'stays' if timed[0] is rival else 'gives way'}."


def as_json(bucket: Bucket, search: Search) -> dict[str, Any]:
    trials, agreement = search.trials, agreement_of(search.trials)
    modelled, stored = by_model(trials), search.case.formats[0]
    kv_dtype = stored.name if stored is INT4 else str(stored.dtype).removeprefix("torch.")
    names = {"kernel": kernel_of(trials[0].config).name, "kv_dtype": kv_dtype}
    untimed = dict.fromkeys(trial.config for trial in modelled + trials if trial.waiting)
    return {
        "case": dataclasses.asdict(search.case),
        "arch": search.gpu.arch,
        "planned_for": search.gpu.name,
        "bucket": names | bucket.traits._asdict() | bucket.sizes._asdict(),
        "current": config_json(trials[0].config),
        "ranked": [_trial_json(trial) for trial in by_time(trials)],
        "modelled": [{"rank": rank} | _trial_json(trial) for rank, trial in enumerate(modelled, 1)],
        "dropped": [_trial_json(trial) for trial in trials if trial.dropped],
        "untimed": [config_json(config) for config in untimed],
        "rival": search.rival and _trial_json(search.rival),
        "agreement": agreement and dataclasses.asdict(agreement),
    }


def _trial_json(trial: Trial) -> dict[str, Any]:
    figures = dataclasses.asdict(trial) | {"config": config_json(trial.config)}
    call = figures.pop("prediction") or {}
    modelled = {name: call.get(name) for name in ("modelled_us", "limit", "per_unit", "unit")}
    return {"variant": kernel_of(trial.config).variant} | figures | modelled
