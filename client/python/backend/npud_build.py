"""The build backend: maturin, plus the `npud` program and the libraries that it looks for.

It has these config settings:

- `profile=dev` makes a debug build.
- `target=TRIPLE` builds for that Rust target.
- `compatibility=manylinux_2_28` gives the wheel that tag.
"""

import json
import shlex
import shutil
import subprocess
from collections.abc import Mapping
from pathlib import Path
from typing import NoReturn

import maturin

PACKAGE = Path(__file__).resolve().parent.parent
# maturin puts this folder in the wheel.
DATA = PACKAGE / "npud._native.data"
# pip installs this folder as PREFIX/lib/npud, where PREFIX/bin/npud looks for its libraries.
LIBRARIES = DATA / "data" / "lib" / "npud"
FOLDERS = {"npud": DATA / "scripts", "libnpud_sim.so": LIBRARIES, "libnpud_exec.so": LIBRARIES}


class UnsupportedOperation(Exception):
    """The name that PEP 517 gives it."""


def build_wheel(
    wheel_directory: str,
    config_settings: Mapping[str, str] | None = None,
    metadata_directory: str | None = None,
) -> str:
    """Build the wheel, and give its file name."""
    chosen = config_settings or {}
    cargo_options = ["--locked", "--profile", chosen.get("profile", "release")]
    if triple := chosen.get("target"):
        cargo_options += ["--target", triple]
    built = _build_program(cargo_options)
    try:
        for name, folder in FOLDERS.items():
            folder.mkdir(parents=True, exist_ok=True)
            shutil.copy(built[name], folder)
        # Cargo gives the simulator's library no hash, so two workspaces cannot share one folder.
        target = built["npud"].parents[2 if triple else 1] / "python"
        arguments = [*cargo_options, "--target-dir", str(target)]
        if compatibility := chosen.get("compatibility"):
            arguments += ["--compatibility", compatibility]
        settings = {"maturin.build-args": shlex.join(arguments)}
        return str(maturin.build_wheel(wheel_directory, settings, metadata_directory))
    finally:
        shutil.rmtree(DATA)


def build_sdist(sdist_directory: str, config_settings: object = None) -> NoReturn:
    """Refuse: the source is the whole repository."""
    raise UnsupportedOperation("npud has no source distribution; build a wheel from its repository")


def _build_program(cargo_options: list[str]) -> dict[str, Path]:
    """Build the program and its dependencies, and return their files by name."""
    if shutil.which("cargo") is None:
        raise SystemExit("building npud needs Rust, and cargo is not on PATH")
    command = ["cargo", "build", "--bin", "npud", *cargo_options]
    command += ["--message-format", "json-render-diagnostics"]
    messages = subprocess.check_output(command, cwd=PACKAGE.parent.parent, text=True)
    files = (json.loads(line).get("filenames", []) for line in messages.splitlines())
    return {Path(file).name: Path(file) for group in files for file in group}
