"""Finds and ends the keepers of one folder. They are not children of this process."""

import contextlib
import fcntl
import os
import signal
import time
from pathlib import Path


def pid_of(folder: Path, device: int) -> int | None:
    """The pid of a chip's keeper, if one runs."""
    return _holder(folder / f"npu{device}.lock")


def end_all(folder: Path, timeout: float) -> bool:
    """Kill each keeper, and return whether all of them have ended within `timeout` seconds."""
    deadline = time.monotonic() + timeout
    locks = [lock for lock in folder.glob("npu*.lock") if lock.stem[3:].isdigit()]
    while pids := [pid for pid in map(_holder, locks) if pid is not None]:
        if time.monotonic() > deadline:
            return False
        for pid in pids:
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
        time.sleep(0.005)
    return True


def _holder(lock: Path) -> int | None:
    """The file keeps the pid of a keeper that has ended, so only a held lock counts."""
    while True:
        try:
            with lock.open() as file:
                try:
                    fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
                    return None
                except BlockingIOError:
                    if text := file.read().strip():
                        return int(text)
        except FileNotFoundError:
            return None
        # The keeper writes its pid just after it has taken the lock.
        time.sleep(0.001)
