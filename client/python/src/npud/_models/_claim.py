"""Decides whether this process attaches a set or builds it."""

from __future__ import annotations

import contextlib
import dataclasses
import logging

from .._client import Client
from .._drafts._draft import Draft
from .._names import Name
from .._sets import AttachedSet, SetInfo
from ..errors import DeadlineExceededError, Error, NotFoundError
from . import _checkpoint

# Another process has replaced, marked or evicted the set since this process found it.
_RACES = ("FINGERPRINT_MISMATCH", "SET_CHANGED", "UNKNOWN_NAME", "EVICTING", "EVICTED")
_ATTEMPTS = 3
_EVICTION_SECONDS = 1


class _CopyFailed(Exception):
    pass


@dataclasses.dataclass(frozen=True)
class Slot:
    """The set that a process wants."""

    client: Client
    name: Name
    chip: int
    fingerprint: str
    wait: float
    """How long to wait for another process that is building the set."""
    log: logging.Logger
    may_copy: bool = True
    """Whether a set with this fingerprint on another chip may be copied."""

    def claim(self) -> AttachedSet | Draft:
        """Return the set if it is current, or else a draft, which no other process gets."""
        for _ in range(_ATTEMPTS - 1):
            try:
                return self._try_to_claim()
            except _CopyFailed as error:
                self.log.warning("npud could not copy the set %s", error)
                break
            except Error as error:
                if error.reason not in _RACES:
                    raise
        return self.without_copying()._try_to_claim()

    def without_copying(self) -> Slot:
        return dataclasses.replace(self, may_copy=False)

    def _try_to_claim(self) -> AttachedSet | Draft:
        client, name, device = self.client, self.name, self.client.physical_device(self.chip)
        draft = client.begin_set(
            name, device=device, wait=self.wait, fingerprint=self.fingerprint, replace=True
        )
        found = self._find()
        if draft is None:
            if found and found.devices != [self.chip]:
                client.park_set(name)
                client.restore_set(name, device)
            return client.attach_set(name, fingerprint=self.fingerprint)
        if found:
            fields = _checkpoint.differences(found.fingerprint, self.fingerprint)
            cause = f"it differs in: {', '.join(fields)}" if fields else "its tensors have changed"
            self.log.info("npud replaces the set %s, because %s", name.name, cause)
            if not found.importers:
                # Two versions of a large model do not fit on a chip.
                self.evict_if_unused()
        for other in client.sets(name.namespace):
            if self._can_copy(other):
                with draft:
                    self._copy(other, draft)
                return client.attach_set(name, fingerprint=self.fingerprint)
        return draft

    def _can_copy(self, other: SetInfo) -> bool:
        """A scheduler may give an engine another chip than the one that holds its set."""
        is_own = str(other.name.owner) == self.client.identity.user and other.devices != [self.chip]
        is_usable = not (other.parked or other.evicting or other.changed_tensors)
        return self.may_copy and is_own and is_usable and other.fingerprint == self.fingerprint

    def _copy(self, other: SetInfo, draft: Draft) -> None:
        client = self.client
        try:
            source = client.lookup_set(other.name, fingerprint=self.fingerprint, leave_parked=True)
            draft._copy_set(source.buffers, source.manifest())
            # The copy gets new hashes, which must not hide an earlier write to the source.
            found = client.verify_set(other.name)
        except Error as error:
            raise _CopyFailed(f"{other.name.name}: {error}") from None
        if found.changed_count or found.info.commit_time != source.info.commit_time:
            raise _CopyFailed(f"{other.name.name}: its tensors have changed")
        draft.commit(metadata=source.metadata)
        self.log.info("npud has copied the set %s to chip %d", other.name.name, self.chip)

    def _find(self) -> SetInfo | None:
        with contextlib.suppress(NotFoundError):
            return self.client.lookup_set(self.name, leave_parked=True).info
        return None

    def evict_if_unused(self) -> None:
        with contextlib.suppress(NotFoundError, DeadlineExceededError):
            self.client.evict_set(self.name, timeout=_EVICTION_SECONDS)
