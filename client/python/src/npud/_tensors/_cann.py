"""Makes this package start the same CANN, in the same way, as torch_npu would.

torch_npu may be imported at any later time, so this looks at its files and imports nothing.
"""

import functools
import importlib.util
import os
from pathlib import Path

from .. import _native


def prepare() -> None:
    """Tell the native code what torch_npu needs, if it is installed. This starts nothing."""
    if (package := _torch_npu_folder()) is None:
        return
    older, current = _existing(package / "acl.json"), _existing(package / "acl_default.json")
    if chosen := os.getenv("TORCH_ACL_INIT_CONFIG_PATH"):
        older = current = Path(chosen).absolute()
    _native.register_framework(current or older, older, shared_simulator())


@functools.cache
def shared_simulator() -> Path | None:
    """The `lib64` of `npud sim cann`, if torch_npu is installed and would load it as its CANN."""
    return simulator_on_library_path() if _torch_npu_folder() else None


def simulator_on_library_path() -> Path | None:
    """The `lib64` of `npud sim cann`, if this process's CANN is there."""
    libraries = (Path(folder, "libascendcl.so") for folder in _library_path())
    library = next(filter(os.path.exists, libraries), None)
    if library is None or library.resolve().name != "libnpud_sim.so":
        return None
    folder, named = library.parent.resolve(), os.getenv("NPUD_CANN_DIR")
    return folder if not named or Path(named).resolve() in (folder, folder.parent) else None


def _torch_npu_folder() -> Path | None:
    try:
        spec = importlib.util.find_spec("torch_npu")
    except ValueError:
        # Something other than a package has that name in `sys.modules`.
        return None
    return Path(spec.origin).parent if spec and spec.origin else None


def _existing(path: Path) -> Path | None:
    return path if os.path.isfile(path) else None


def _library_path() -> list[str]:
    """The dynamic linker reads the variable once, so a change in `os.environ` does not count."""
    try:
        variables = os.fsdecode(Path("/proc/self/environ").read_bytes()).split("\0")
    except OSError:
        variables = []
    at_start = dict(variable.partition("=")[::2] for variable in variables if "=" in variable)
    # A program that sets its process title overwrites that file's contents.
    path = (at_start or os.environ).get("LD_LIBRARY_PATH")
    return path.split(":") if path else []
