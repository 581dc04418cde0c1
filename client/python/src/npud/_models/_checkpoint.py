"""Says which checkpoint a model's name means, without reading a weight file."""

from __future__ import annotations

import hashlib
import json
import os
import re
from collections.abc import Mapping
from pathlib import Path

from . import Declined

_SUFFIXES = (".safetensors", ".bin", ".pt", ".pth", ".ckpt", ".gguf", ".npz", ".json", ".py")


def identify(model: str, revision: str | None = None, cache_dir: str | None = None) -> str:
    """Return a hub model's commit, or a digest of the names, sizes and times of local files.

    The engine has already fetched a hub model's configuration, so the cache knows the commit.
    """
    if os.path.exists(model):
        return f"files {digest(_files(Path(model)))}"
    if commit := getattr(revision, "resolved", None):
        return f"{model} at {commit}"
    from huggingface_hub import try_to_load_from_cache

    for folder in dict.fromkeys([None, cache_dir]):
        for name in ["config.json", "params.json"]:
            try:
                found = try_to_load_from_cache(model, name, folder, revision)
            except ValueError:
                break
            if isinstance(found, str):
                return f"{model} at {Path(found).parent.name}"
    raise Declined(f"{model} is not a folder, and the hub's cache does not have its revision")


def _files(path: Path) -> list[object]:
    """The change time also shows a new file that has the old size and modification time."""
    files = [path] if path.is_file() else [*path.glob("*"), *path.glob("[!.]*/*")]
    found: list[object] = []
    for file in sorted(it for it in files if it.suffix in _SUFFIXES and it.is_file()):
        status = file.stat()
        times = status.st_mtime_ns, status.st_ctime_ns
        found.append((str(file.relative_to(path)), status.st_size, *times))
    return found


def short_name(model: str) -> str:
    """A name for the model's sets. Folders with the same last part get different names."""
    if os.path.exists(model):
        path = os.path.abspath(model)
        model = f"{os.path.basename(path)[:100]}-{digest(path)[:8]}"
    return re.sub(r"[^\w.-]", "--", model, flags=re.ASCII)[-200:]


def digest(value: object) -> str:
    text = json.dumps(_ordered(value), sort_keys=True, default=str)
    return hashlib.sha256(text.encode()).hexdigest()[:32]


def _ordered(value: object) -> object:
    """The order of a set differs between processes, and JSON cannot sort keys of mixed types."""
    if isinstance(value, Mapping):
        return {str(key): _ordered(item) for key, item in value.items()}
    if isinstance(value, set | frozenset):
        return sorted(map(str, value))
    return [_ordered(item) for item in value] if isinstance(value, list | tuple) else value


def fingerprint(fields: Mapping[str, object]) -> str:
    return json.dumps(fields, sort_keys=True, default=str)


def differences(old: str, new: str) -> list[str]:
    """The names of the fields in which two fingerprints differ."""
    try:
        before, after = dict(json.loads(old)), dict(json.loads(new))
    except (TypeError, ValueError):
        return ["origin"]
    return sorted(key for key in {*before, *after} if before.get(key) != after.get(key))
