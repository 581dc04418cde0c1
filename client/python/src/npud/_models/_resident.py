"""Watches the set that an engine serves from, and keeps the engine from writing to it."""

from __future__ import annotations

import os
import threading
import weakref
from collections.abc import Iterable
from typing import NoReturn

from .. import _native
from ..errors import ClosedError, Error, FailedPreconditionError
from ._claim import Slot


class Resident:
    """A model's weights in a set."""

    def __init__(self, slot: Slot, mappings: list[_native.Memory], *, was_attached: bool) -> None:
        self.slot, self._mappings = slot, mappings
        self.was_attached = was_attached
        """False if this process has built the set."""
        self.outlives_daemon = all(it.keeper_bare_tgid is not None for it in mappings)
        self._verifier: threading.Thread | None = None

    def watch(self, model: object) -> None:
        """While the model exists, end this process if the set is lost. It could answer wrongly."""
        weakref.finalize(model, self._close).atexit = False
        threading.Thread(target=self._watch, name="npud-watch", daemon=True).start()

    def _close(self) -> None:
        _native.Call.in_background([mapping.close() for mapping in self._mappings])

    def _watch(self) -> None:
        try:
            cause = _native.Memory.lost(self._mappings, None).wait()
        except ClosedError:
            return
        self._stop(f"its weights in the set {self.slot.name.name} are lost: {cause}")

    def start_verifying(self) -> None:
        """Let the daemon hash the set in the background. A change marks the set."""
        self._verifier = threading.Thread(target=self._verify, name="npud-verify", daemon=True)
        self._verifier.start()

    def finish_verifying(self) -> None:
        if self._verifier:
            self._verifier.join()

    def _verify(self) -> None:
        slot, name = self.slot, self.slot.name.name
        try:
            found = slot.client.verify_set(slot.name)
        except Error as error:
            slot.log.warning("npud could not verify the set %s: %s", name, error)
            return
        if not found.changed_count or found.info.fingerprint != slot.fingerprint:
            return
        changes = f"{found.changed_count} tensors, such as {', '.join(found.changed_names[:3])}"
        if self.was_attached:
            self._stop(f"a process has written to the set {name}, and has changed {changes}")
        slot.log.warning(
            "npud will not share the set %s, because %s have changed during the warm-up",
            name,
            changes,
        )

    def _stop(self, cause: str) -> NoReturn:
        self.slot.log.critical(
            "npud stops this engine, because %s. Its next start will load the checkpoint.", cause
        )
        os._exit(1)

    def refuse(self, target: object, methods: Iterable[str]) -> None:
        """Make those of these methods that `target` has raise an error."""
        for method in methods:
            if callable(getattr(type(target), method, None)):
                vars(target)[method] = _Refusal(method, self.slot.name.name)


class _Refusal:
    def __init__(self, method: str, set_name: str) -> None:
        self._message = (
            f"{method} is refused, because the weights are in the npud set {set_name}, which "
            "other engines share; start the engine with another load format to use it"
        )

    def __call__(self, *_args: object, **_kwargs: object) -> NoReturn:
        raise FailedPreconditionError(self._message, "WEIGHTS_SHARED")
