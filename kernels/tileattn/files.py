"""Files that users keep: JSON that says what it is and where it was made, written atomically."""

import importlib.metadata
import json
import os
import uuid
from pathlib import Path
from typing import Any

FORMAT = 1


def library_versions() -> dict[str, str]:
    import torch
    import triton

    try:
        own = importlib.metadata.version("tileattn")
    except importlib.metadata.PackageNotFoundError:
        own = "source checkout"
    return {"tileattn": own, "torch": str(torch.__version__), "triton": triton.__version__}


def write_atomically(path: Path, content: str | bytes) -> None:
    """Whatever happens, `path` holds either all of its old content or all of the new."""
    path = path.resolve()  # write through a link, not over it
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".{path.name}.{uuid.uuid4().hex}")
    try:
        with draft.open("wb") as file:
            file.write(content.encode() if isinstance(content, str) else content)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    except OSError as error:
        raise OSError(f"cannot write {path}: {error.strerror or error}") from error
    finally:
        draft.unlink(missing_ok=True)


def document(kind: str, gpu: str | None, **body: Any) -> dict[str, Any]:
    """`body` under the header that every kept file has. `gpu` is the card's name, or None without one."""
    return {"kind": kind, "format": FORMAT, "gpu": gpu, "versions": library_versions(), **body}


def write_document(path: Path, content: dict[str, Any]) -> None:
    write_atomically(path, json.dumps(content, indent=2) + "\n")


def read_document(path: Path, kind: str) -> dict[str, Any]:
    """Checks the header. The body is the caller's to check."""
    try:
        content = json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{path} is damaged, or is not a {kind}: {error}") from error
    if not isinstance(content, dict) or content.get("kind") != kind:
        raise ValueError(f'{path} is not a {kind}: it lacks "kind": "{kind}"')
    if content.get("format") != FORMAT:
        raise ValueError(
            f"{path} has format {content.get('format')!r} and this tileattn reads format {FORMAT}; "
            "a newer format needs a newer tileattn"
        )
    if not isinstance(content.get("gpu", 0), str | None) or not isinstance(content.get("versions"), dict):
        raise ValueError(f'{path} is damaged: it needs a "gpu" name and "versions"')
    return content
