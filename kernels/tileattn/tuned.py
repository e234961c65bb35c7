"""Tuned tables: for one GPU, the config that won in each shape bucket."""

import dataclasses
import functools
import os
import re
import warnings
from pathlib import Path
from typing import Any, NamedTuple

from tileattn import files
from tileattn.config import CONFIG_TYPES, Bucket, Choice, Config
from tileattn.gpu import Gpu

KIND = "tuned table"
SHIPPED = Path(__file__).parent / "tables"


class Table(NamedTuple):
    gpu: str
    configs: dict[Bucket, Config]


def tuned_choices(bucket: Bucket, gpu: Gpu) -> tuple[Choice, ...]:
    """The user's entry for the bucket, then the shipped one. A process reads each table once."""
    return _choices(os.environ.get("TILEATTN_TUNED"), bucket, gpu.name)


def file_name(gpu_name: str) -> str:
    return "-".join(re.findall("[a-z0-9]+", gpu_name.lower())) + ".json"


def user_table(gpu_name: str) -> Path:
    """Where the user's table for this GPU is, or would be."""
    setting = os.environ.get("TILEATTN_TUNED")
    if setting and setting != "off":
        return Path(setting).expanduser()
    return Path(os.environ.get("XDG_CONFIG_HOME") or Path.home() / ".config") / "tileattn" / file_name(gpu_name)


def read_table(path: Path) -> Table:
    content = files.read_document(path, KIND)
    try:
        return Table(content["gpu"], dict(map(_parse_entry, content["entries"])))
    except KeyError as error:
        raise ValueError(f"{path} is damaged: {error} is missing") from error
    except (TypeError, ValueError) as error:
        raise ValueError(f"{path} is damaged: {error}") from error


def configs_to_keep(path: Path, gpu_name: str) -> dict[Bucket, Config]:
    """What an update of `path` must preserve. Refuses a damaged table, and one of another GPU."""
    table = read_table(path) if path.exists() else Table(gpu_name, {})
    if table.gpu != gpu_name:
        raise ValueError(f"{path} is the table of {table.gpu}, not of {gpu_name}; name another file")
    return table.configs


def update_table(path: Path, gpu_name: str, winners: dict[Bucket, Config]) -> None:
    configs = configs_to_keep(path, gpu_name) | winners
    entries = [{"bucket": key._asdict(), "config": dataclasses.asdict(configs[key])} for key in sorted(configs)]
    files.write_document(path, files.document(KIND, gpu_name, entries=entries))
    _choices.cache_clear()
    _tables.cache_clear()


def _parse_entry(entry: dict[str, Any]) -> tuple[Bucket, Config]:
    bucket = Bucket(**entry["bucket"])
    for name, wanted in Bucket.__annotations__.items():
        if type(getattr(bucket, name)) is not wanted:
            raise ValueError(f"a bucket's {name} must be of type {wanted.__name__}, got {getattr(bucket, name)!r}")
    if bucket.kernel not in CONFIG_TYPES:
        raise ValueError(f"a bucket's kernel must be one of {', '.join(CONFIG_TYPES)}, got {bucket.kernel!r}")
    return bucket, CONFIG_TYPES[bucket.kernel](**entry["config"])


@functools.cache
def _choices(setting: str | None, bucket: Bucket, gpu_name: str) -> tuple[Choice, ...]:
    tables = _tables(setting, gpu_name).items()
    return tuple(Choice(configs[bucket], source, bucket) for source, configs in tables if bucket in configs)


@functools.cache
def _tables(setting: str | None, gpu_name: str) -> dict[str, dict[Bucket, Config]]:
    if setting == "off":
        return {}
    paths = {"tuned": user_table(gpu_name), "shipped": SHIPPED / file_name(gpu_name)}
    if setting and not paths["tuned"].is_file():
        raise ValueError(f"TILEATTN_TUNED must name a tuned table or be 'off', and there is no file {paths['tuned']}")
    tables = {}
    for source, path in paths.items():
        if path.exists():
            table = read_table(path)
            if table.gpu == gpu_name:
                tables[source] = table.configs
            else:
                warnings.warn(f"{path} was tuned on {table.gpu} and is not used on {gpu_name}", stacklevel=2)
    return tables
