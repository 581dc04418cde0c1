"""The loader's part of `--model-loader-extra-config`."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from typing import Any

from .._models._checkpoint import short_name

LOAD_FORMAT = "npud"
NAMESPACE = "vllm"

_TYPES: dict[str, tuple[type, ...]] = {
    "required": (bool,),
    "verify": (bool,),
    "wait": (int, float),
    "socket": (str,),
    "name": (str,),
    "checkpoint": (str,),
}


@dataclasses.dataclass(frozen=True)
class Options:
    required: bool = False
    verify: bool = True
    wait: float = 900
    socket: str | None = None
    name: str | None = None
    checkpoint: str | None = None
    others: dict[str, Any] = dataclasses.field(default_factory=dict)
    """These go to vLLM's default loader, which refuses the keys that it does not know."""

    @staticmethod
    def parse(config: object) -> Options:
        if not isinstance(config := config or {}, Mapping):
            raise ValueError("--load-format npud needs a JSON object as its extra configuration")
        own = {key: value for key, value in config.items() if key in _TYPES}
        for key, value in own.items():
            if type(value) not in _TYPES[key]:
                expected = _TYPES[key][-1].__name__
                raise ValueError(f"npud's option {key!r} must be a {expected}, not {value!r}")
            if value == "" or (key == "wait" and not value >= 0):
                raise ValueError(f"npud's option {key!r} cannot be {value!r}")
        return Options(**own, others={key: it for key, it in config.items() if key not in own})

    def set_name(self, model: str, chip: int) -> str:
        """The name has no layout and no dtype, so that a change of those frees the old set."""
        return f"{self.name or short_name(model)}.chip{chip}"
