"""What is known of each config so far, kept on disk so that a run can resume."""

import dataclasses
import hashlib
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

import tileattn
from tileattn import files
from tileattn.config import CONFIG_TYPES, Config
from tileattn_bench.workload import Case

KIND = "tuning in progress"


@dataclass
class Trial:
    config: Config
    dropped: str | None = None  # why
    registers: int | None = None  # this and the next two: the most in any of its kernels, once compiled
    spills: int | None = None
    shared_bytes: int | None = None
    seconds: float | None = None
    spread: float | None = None
    finalist: bool = False  # its time is from the last, longer round

    @property
    def waiting(self) -> bool:
        return self.dropped is None and self.seconds is None


class Progress:
    """Holds only for the card, library versions and kernel source that it was made with."""

    def __init__(self, path: Path, gpu_name: str, *, fresh: bool = False) -> None:
        self.path = path
        self._header = files.document(KIND, gpu_name, source=source_digest())
        self._cases = self._read() if path.exists() and not fresh else {}

    def trials(self, case: Case, configs: Iterable[Config]) -> list[Trial]:
        """`save` keeps whatever is then set on them."""
        known = self._cases.setdefault(str(case), {})
        return [known.setdefault(config, Trial(config)) for config in configs]

    def save(self) -> None:
        cases = {
            name: [dataclasses.asdict(trial) for trial in known.values() if not trial.waiting]
            for name, known in self._cases.items()
        }
        files.write_document(self.path, self._header | {"cases": cases})

    def forget(self, cases: Iterable[Case]) -> None:
        """So that tuning them again measures again."""
        for case in cases:
            del self._cases[str(case)]
        if self._cases:
            self.save()
        else:
            self.path.unlink(missing_ok=True)

    def _read(self) -> dict[str, dict[Config, Trial]]:
        try:
            content = files.read_document(self.path, KIND)
            if any(content[key] != value for key, value in self._header.items()):
                return {}
            return {name: _parse_trials(name, entries) for name, entries in content["cases"].items()}
        except (ValueError, TypeError, KeyError, AttributeError) as error:
            raise ValueError(f"cannot resume from {self.path}, which is damaged; --fresh starts over") from error


def _parse_trials(case_name: str, entries: list[dict]) -> dict[Config, Trial]:
    config_type = CONFIG_TYPES[case_name.partition(":")[0]]
    trials = [Trial(config_type(**entry.pop("config")), **entry) for entry in entries]
    if not all(trial.seconds is None or trial.seconds > 0 for trial in trials):
        raise ValueError("a time must be positive")
    return {trial.config: trial for trial in trials}


def source_digest() -> str:
    sources = sorted(Path(tileattn.__file__).parent.rglob("*.py"))
    return hashlib.sha256(b"".join(path.read_bytes() for path in sources)).hexdigest()
