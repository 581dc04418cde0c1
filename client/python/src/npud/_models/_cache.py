"""Loads an engine's model from a set if there is one, and else leaves the model in a new set."""

from __future__ import annotations

import dataclasses
import gc
import json
import zlib
from collections.abc import Callable
from typing import NamedTuple, Protocol

import torch

from .._drafts._draft import Draft
from .._packing import TensorInfo
from .._sets import AttachedSet
from ..errors import Error
from . import Declined, _weights
from ._claim import Slot
from ._graph import Rules, Snapshot
from ._record import record
from ._replay import replay
from ._resident import Resident

# This is part of each fingerprint. Raise it when a description's meaning changes.
FORMAT = 1
# A description can pass the limit of a set's metadata, so it is an entry.
DESCRIPTION = "npud:description"


class Engine(Protocol):
    device: torch.device
    rules: Rules

    def build(self) -> torch.nn.Module:
        """Construct the model, and read no weights."""

    def load(self, on_built: Callable[[torch.nn.Module], None]) -> torch.nn.Module:
        """Load the model as usual. Call `on_built` between its construction and its weights."""

    def forget(self) -> None:
        """Drop all references to the last model, so that another can be built."""

    def fingerprint(self) -> str:
        """Say what the model would be made from now."""


class Outcome(NamedTuple):
    model: torch.nn.Module | None
    """None if the engine must load the model itself."""
    resident: Resident | None = None
    problem: str = ""
    """Why the model is not resident."""


def load(slot: Slot, claimed: AttachedSet | Draft, engine: Engine) -> Outcome:
    """Errors of the engine's own loading are raised. Those of npud become the `problem`."""
    if isinstance(claimed, AttachedSet):
        if (outcome := _attach(slot, claimed, engine)).model is not None:
            return outcome
        slot.log.warning("npud cannot use the set %s: %s", slot.name.name, outcome.problem)
        try:
            _discard(claimed, engine)
            slot.evict_if_unused()
            claimed = slot.without_copying().claim()
        except Error as error:
            return Outcome(None, problem=str(error))
        if isinstance(claimed, AttachedSet):
            claimed.close()
            return outcome
    with claimed:
        if (outcome := _keep(slot, claimed, engine)).model is None:
            _discard(claimed, engine)
    return outcome


def _discard(memory: AttachedSet | Draft, engine: Engine) -> None:
    engine.forget()
    gc.collect()
    memory.close()
    _weights.release_cached_memory(engine.device)


def _attach(slot: Slot, attached: AttachedSet, engine: Engine) -> Outcome:
    try:
        description = json.loads(zlib.decompress(attached[DESCRIPTION]._to_host().tobytes()))
    except (KeyError, ValueError, zlib.error) as error:
        return Outcome(None, problem=f"its description is missing or damaged: {error}")
    try:
        _check_device(attached[DESCRIPTION].on_host, engine.device)
        model = replay(engine.build, description, attached, engine.device, engine.rules)
    except (Declined, Error) as error:
        return Outcome(None, problem=str(error))
    return Outcome(model, Resident(slot, attached._mappings, was_attached=True))


@dataclasses.dataclass
class _Observer:
    engine: Engine
    snapshot: Snapshot | None = None
    problem: str = "the engine has not shown the model before its weights"

    def __call__(self, model: torch.nn.Module) -> None:
        try:
            self.snapshot = Snapshot(model, self.engine.device, self.engine.rules)
        except Exception as error:
            self.problem = f"npud could not inspect the model: {error!r}"


def _keep(slot: Slot, draft: Draft, engine: Engine) -> Outcome:
    observer = _Observer(engine)
    model = engine.load(observer)
    try:
        if observer.snapshot is None:
            raise Declined(observer.problem)
        if engine.fingerprint() != slot.fingerprint:
            raise Declined("the checkpoint or the configuration has changed during the load")
        description, storages = record(model, observer.snapshot)
        planned = _weights.plan(storages)
        size = len(text := bytearray(zlib.compress(json.dumps(description).encode())))
        [entry] = draft._allocate([TensorInfo(DESCRIPTION, "U8", (size,), (1,), None, 0, 0, size)])
        _check_device(entry.on_host, engine.device)
        entry.torch().copy_(torch.frombuffer(text, dtype=torch.uint8))
    except Exception as error:
        # The model has not been touched, so no failure of npud may cost the engine its start.
        return Outcome(model, problem=explain(error))
    try:
        _weights.move(planned, draft, engine.device)
        mappings = draft._attach_all()
        draft.commit()
    except Exception as error:
        # Some of the weights are now in memory that may be gone.
        return Outcome(None, problem=explain(error))
    return Outcome(model, Resident(slot, mappings, was_attached=False))


def _check_device(is_on_host: bool, device: torch.device) -> None:
    if device.type != ("cpu" if is_on_host else "npu"):
        where = "the host, because the daemon is simulated" if is_on_host else "an NPU"
        raise Declined(f"the model is on {device}, but a set's tensors are on {where}")


def explain(error: Exception) -> str:
    return str(error) if isinstance(error, Declined | Error) else repr(error)
