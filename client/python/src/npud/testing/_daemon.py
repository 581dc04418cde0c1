"""Starts and stops the `npud` program that came with the package."""

from __future__ import annotations

import atexit
import functools
import importlib.metadata
import os
import shutil
import signal
import subprocess
import tempfile
import time
from collections.abc import Mapping, Sequence
from pathlib import Path

from typing_extensions import Self

import npud

from .._tensors._cann import simulator_on_library_path
from . import _keepers

_TIMEOUT_SECONDS = 30
# Under systemd or Kubernetes the daemon starts no keepers, but the tests may run there.
_HIDDEN_VARIABLES = ("NPUD_", "ASCEND_", "KUBERNETES_", "INVOCATION_ID", "NOTIFY_SOCKET")


class DaemonError(Exception):
    """The simulated daemon did not start, failed, or saw behaviour that is undefined on an NPU."""


def executable() -> Path:
    """The `npud` program in `NPUD_TESTING_PROGRAM`, or else the one that came with this package."""
    if not (given := os.getenv("NPUD_TESTING_PROGRAM")):
        return _installed_program()
    if not (os.path.isfile(given) and os.access(given, os.X_OK)):
        raise DaemonError(f"NPUD_TESTING_PROGRAM is {given}, which is not an executable file")
    return Path(given).resolve()


@functools.cache
def _installed_program() -> Path:
    for file in importlib.metadata.files("npud") or []:
        if file.name == "npud" and os.path.isfile(program := Path(file.locate())):
            return program.resolve()
    raise DaemonError("the npud program is missing; build this package with pip, not maturin alone")


@functools.cache
def _host(pid: int, *hardware: object) -> Path:
    """A process can join only one simulated host, so its daemons share one where they can."""
    folder = tempfile.mkdtemp(prefix="npud-host-")

    @atexit.register
    def remove() -> None:
        if os.getpid() == pid:
            shutil.rmtree(folder, ignore_errors=True)

    return Path(folder)


def hardware_variables(devices: int | None, soc: str | None, memory: str | None) -> dict[str, str]:
    """The simulator's variables for the values that are given."""
    values = {"NPUD_SIM_DEVICES": devices, "NPUD_SIM_SOC": soc, "NPUD_SIM_MEMORY": memory}
    return {name: str(value) for name, value in values.items() if value is not None}


def _choose_host(wanted: dict[str, str]) -> tuple[Path, dict[str, str]]:
    """Return the host's folder and variables. Use torch_npu's host, if it has the wanted chips."""
    defaults = hardware_variables(8, "910B", "64GiB")
    if simulator_on_library_path() and (folder := os.getenv("NPUD_SIM_DIR")):
        names = [*defaults, "NPUD_SIM_CANN"]
        its_own = {name: os.environ[name] for name in names if os.getenv(name)}
        if wanted.items() <= (defaults | its_own).items():
            return Path(folder), its_own
    hardware = defaults | wanted
    return _host(os.getpid(), *hardware.values()), hardware


class SimulatedDaemon:
    """A new `npud serve --sim` on a private socket.

    It runs until `stop`, the end of `with`, or this interpreter's exit. Ctrl-C does not reach it.

    `args` are further flags of `npud serve`, and `env` further variables, such as
    `NPUD_SIM_FAULTS`. One process can map memory from only one combination of `devices`, `soc`
    and `memory`: map any other in a subprocess. They default to eight 910B chips of 64 GiB, or to
    torch_npu's chips under `python -m npud.testing`.

    With `keepers`, resident sets and attachments survive `kill` and `restart`. The keepers end
    with `stop`.
    """

    socket: Path
    """For `npud.connect`, or for `NPUD_SOCKET` in another process."""
    process: subprocess.Popen[bytes]
    """The daemon that was started last."""

    def __init__(
        self,
        *,
        devices: int | None = None,
        soc: str | None = None,
        memory: str | None = None,
        args: Sequence[str | os.PathLike[str]] = (),
        env: Mapping[str, str] | None = None,
        keepers: bool = False,
    ) -> None:
        program, self._owner = executable(), os.getpid()
        host, hardware = _choose_host(hardware_variables(devices, soc, memory))
        self._violations_file, self._earlier_violations = host / "violations", 0
        self._earlier_violations = len(self.violations())
        self._folder = Path(tempfile.mkdtemp(prefix="npud-"))
        self.socket = self._folder / "npud.sock"
        self._env = {
            **{k: v for k, v in os.environ.items() if not k.startswith(_HIDDEN_VARIABLES)},
            "NPUD_SIM_DIR": str(host),
            **hardware,
            **(env or {}),
        }
        self._keeper_dir = self._folder / "keepers"
        self._command = [program, "serve", "--sim", "--socket", self.socket, *args]
        if keepers:
            self._command += ["--keeper-dir", self._keeper_dir]
        try:
            self._start()
        except BaseException:
            shutil.rmtree(self._folder)
            raise
        atexit.register(self.stop)

    def _start(self) -> None:
        with (self._folder / "log").open("ab") as log:
            self.process = subprocess.Popen(
                self._command,
                env=self._env,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                # A terminal sends Ctrl-C to its whole foreground group.
                start_new_session=True,
            )
        try:
            self._wait_until_it_serves()
        except BaseException:
            self.process.kill()
            self.process.wait()
            raise

    def _wait_until_it_serves(self) -> None:
        deadline = time.monotonic() + _TIMEOUT_SECONDS
        while self.process.poll() is None and time.monotonic() < deadline:
            try:
                return self.connect().close()
            except npud.UnavailableError:
                time.sleep(0.005)
        raise DaemonError(f"the simulated daemon did not start:\n{self.log()}")

    def connect(self) -> npud.Client:
        """A new blocking client."""
        return npud.connect(self.socket)

    def kernels(self, *names: str) -> bytes:
        """A kernel object for `Device.load_module`, with the built-in twins or with these."""
        with tempfile.NamedTemporaryFile(dir=self._folder) as file:
            command = [str(executable()), "sim", "kernels", "-o", file.name, *names]
            subprocess.run(command, env=self._env, stdout=subprocess.DEVNULL, check=True)
            return Path(file.name).read_bytes()

    def log(self) -> str:
        """What the daemon has printed so far, in all of its runs."""
        return (self._folder / "log").read_text(errors="replace")

    def violations(self) -> list[str]:
        """The actions of any process since the daemon's start that are undefined on an NPU."""
        if not self._violations_file.exists():
            return []
        return self._violations_file.read_text().splitlines()[self._earlier_violations :]

    def keeper_pid(self, device: int) -> int | None:
        """The pid of the keeper of the chip with this physical id, if one runs."""
        return _keepers.pid_of(self._keeper_dir, device)

    def kill(self, how: signal.Signals = signal.SIGKILL) -> None:
        """End the daemon with `SIGKILL` or `SIGTERM`, and wait for that. Its keepers go on."""
        self._end(how)
        self._check_status(self.log())

    def restart(self, how: signal.Signals = signal.SIGKILL) -> None:
        """`kill` the daemon if it runs. Start another on the same socket, and wait for that."""
        self.kill(how)
        self._start()

    def stop(self) -> None:
        """Stop the daemon and its keepers. Raise `DaemonError` for a failure or a violation."""
        if os.getpid() != self._owner or not self._folder.exists():
            return
        atexit.unregister(self.stop)
        try:
            self._end(signal.SIGTERM)
        finally:
            keepers_have_ended = _keepers.end_all(self._keeper_dir, _TIMEOUT_SECONDS)
            log = self.log()
            shutil.rmtree(self._folder)
        if violations := self.violations():
            raise DaemonError("the simulator saw violations:\n" + "\n".join(violations))
        self._check_status(log)
        if not keepers_have_ended:
            raise DaemonError(f"a keeper still runs {_TIMEOUT_SECONDS} s after SIGKILL")

    def _end(self, how: signal.Signals) -> None:
        self.process.send_signal(how)
        try:
            self.process.wait(_TIMEOUT_SECONDS)
        finally:
            self.process.kill()

    def _check_status(self, log: str) -> None:
        # A test may kill it on purpose.
        if self.process.returncode not in (0, -signal.SIGKILL):
            raise DaemonError(f"the daemon ended with status {self.process.returncode}:\n{log}")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()
