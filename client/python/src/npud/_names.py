"""Names and grants."""

from __future__ import annotations

from typing import Literal, NamedTuple, TypeAlias

Access: TypeAlias = Literal["use", "attach"]


class Name(NamedTuple):
    """The name of a set, a publication or a team. A plain `str` is in your default namespace."""

    name: str
    namespace: str = "default"
    owner: int | str | None = None
    """The namespace's owner: a uid, `cert:NAME`, `container-root`, `plain-tcp`, or None for you."""


class Grant(NamedTuple):
    """Lets others `use` memory in commands, or also `attach` it."""

    kind: Literal["user", "group", "lease"]
    id: int
    access: Access = "attach"

    @staticmethod
    def user(uid: int, access: Access = "attach") -> Grant:
        """A grant to a user, by the uid on the host. Root in a container is not uid 0."""
        return Grant("user", uid, access)

    @staticmethod
    def group(gid: int, access: Access = "attach") -> Grant:
        """A grant to a group, by the gid on the host. In a container, gid 0 does not count."""
        return Grant("group", gid, access)

    @staticmethod
    def lease(lease: int, access: Access = "attach") -> Grant:
        """A grant to one client, by its `identity.lease`."""
        return Grant("lease", lease, access)
