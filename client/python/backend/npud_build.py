"""The build backend: maturin, plus the `npud` program and the simulator's library.

The config setting `profile=dev` makes a debug build of all three.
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
# pip installs these as PREFIX/bin and PREFIX/lib/npud, where `npud sim cann` looks for the library.
FOLDERS = {"npud": DATA / "scripts", "libnpud_sim.so": DATA / "data" / "lib" / "npud"}


class UnsupportedOperation(Exception):
    """The name that PEP 517 gives it."""


def build_wheel(
    wheel_directory: str,
    config_settings: Mapping[str, str] | None = None,
    metadata_directory: str | None = None,
) -> str:
    """Build the wheel, and give its file name."""
    profile = (config_settings or {}).get("profile", "release")
    built = _build_program(profile)
    try:
        for name, folder in FOLDERS.items():
            folder.mkdir(parents=True, exist_ok=True)
            shutil.copy(built[name], folder)
        # Cargo gives the simulator's library no hash, so two workspaces cannot share one folder.
        target = built["npud"].parent.parent / "python"
        arguments = ["--profile", profile, "--target-dir", str(target)]
        settings = {"maturin.build-args": shlex.join(arguments)}
        return str(maturin.build_wheel(wheel_directory, settings, metadata_directory))
    finally:
        shutil.rmtree(DATA)


def build_sdist(sdist_directory: str, config_settings: object = None) -> NoReturn:
    """Refuse: the source is the whole repository."""
    raise UnsupportedOperation("npud has no source distribution; build a wheel from its repository")


def _build_program(profile: str) -> dict[str, Path]:
    """Build the program and its dependencies, and return their files by name."""
    if shutil.which("cargo") is None:
        raise SystemExit("building npud needs Rust, and cargo is not on PATH")
    command = ["cargo", "build", "--locked", "--bin", "npud", "--profile", profile]
    command += ["--message-format", "json-render-diagnostics"]
    messages = subprocess.check_output(command, cwd=PACKAGE.parent.parent, text=True)
    files = (json.loads(line).get("filenames", []) for line in messages.splitlines())
    return {Path(file).name: Path(file) for group in files for file in group}
