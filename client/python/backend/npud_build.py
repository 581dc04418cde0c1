"""The build backend: maturin, and the `npud` program beside the module, for `npud.testing`.

The config setting `profile=dev` makes a debug build of both.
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
# maturin puts this folder in the wheel, and pip puts what it holds on PATH.
SCRIPTS = PACKAGE / "npud._native.data" / "scripts"


class UnsupportedOperation(Exception):
    """The name that PEP 517 gives it."""


def build_wheel(
    wheel_directory: str,
    config_settings: Mapping[str, str] | None = None,
    metadata_directory: str | None = None,
) -> str:
    """Build the wheel, and give its file name."""
    profile = (config_settings or {}).get("profile", "release")
    program = _build_program(profile)
    SCRIPTS.mkdir(parents=True, exist_ok=True)
    try:
        shutil.copy(program, SCRIPTS)
        # Cargo gives the simulator's library no hash, so two workspaces cannot share one folder.
        target = program.parent.parent / "python"
        arguments = ["--profile", profile, "--target-dir", str(target)]
        settings = {"maturin.build-args": shlex.join(arguments)}
        return str(maturin.build_wheel(wheel_directory, settings, metadata_directory))
    finally:
        shutil.rmtree(SCRIPTS.parent)


def build_sdist(sdist_directory: str, config_settings: object = None) -> NoReturn:
    """Refuse: the source is the whole repository."""
    raise UnsupportedOperation("npud has no source distribution; build a wheel from its repository")


def _build_program(profile: str) -> Path:
    if shutil.which("cargo") is None:
        raise SystemExit("building npud needs Rust, and cargo is not on PATH")
    command = ["cargo", "build", "--locked", "--bin", "npud", "--profile", profile]
    command += ["--message-format", "json-render-diagnostics"]
    messages = subprocess.check_output(command, cwd=PACKAGE.parent.parent, text=True)
    programs = (json.loads(line).get("executable") for line in messages.splitlines())
    return Path(next(filter(None, programs)))
