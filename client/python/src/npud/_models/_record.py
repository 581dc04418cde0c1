"""Describes all that loading has changed in a model. What it cannot describe, it declines.

The description is JSON. `objects` is a table, and a value is a primitive or `[index]`:

| Entry | Meaning |
| --- | --- |
| `["model"]`, `["child", parent, key]` | An object that the model has before it is loaded |
| `["list" or "tuple" or "set" or "size" or "dict", values]` | A new container |
| `["dtype", name]`, `["device", kind]`, `["enum", class, name]`, `["constant", name]` | A value |
| `["tensor", class]` | A new tensor |

`tensors` says which entry of the set each tensor views, and `edits` changes existing objects.
"""

from __future__ import annotations

import collections
import dataclasses
import enum
import gc
import types
from typing import Any

import torch

from . import Declined, _graph
from ._graph import CLASS_KEY, PRIMITIVES, Node, Snapshot, is_tensor, layout_of

# Tensors on the host are copied from the set at each start, so they must be few.
_HOST_BYTES = 64 << 20
_CONTAINERS = {list: "list", tuple: "tuple", set: "set", torch.Size: "size"}
_READ_ONLY = (type, types.FunctionType, collections.deque)


@dataclasses.dataclass
class Storage:
    """The tensors that view one storage. It becomes one entry of the set."""

    name: str
    tensors: list[torch.Tensor]
    is_shared: bool = True
    """If not, each process keeps its own copy."""


def record(model: torch.nn.Module, snapshot: Snapshot) -> tuple[dict[str, Any], list[Storage]]:
    """Return the description, and the storages that the set must hold."""
    recorder = _Recorder(snapshot)
    recorder.walk(model)
    tensors, storages = recorder.place_tensors(model)
    _check_no_tensor_is_outside(snapshot, recorder.tensors, storages)
    description = {"objects": recorder.objects, "edits": recorder.edits, "tensors": tensors}
    return {"signature": snapshot.signature, **description}, storages


class _Recorder:
    def __init__(self, snapshot: Snapshot) -> None:
        self._snapshot = snapshot
        self.objects: list[list[Any]] = []
        self.edits: list[list[Any]] = []
        self.tensors: list[tuple[str, torch.Tensor]] = []
        self._indexes: dict[int | Node, int] = {}
        self._unfinished: set[int] = set()
        self._seen: set[int] = set()
        self._waiting: collections.deque[tuple[str, Any]] = collections.deque()

    def walk(self, model: torch.nn.Module) -> None:
        self._visit("", model)
        while self._waiting:
            path, value = self._waiting.popleft()
            if is_tensor(value):
                self.tensors.append((path, value))
            self._compare(path, value)

    def _visit(self, path: str, value: object) -> None:
        if type(value) not in PRIMITIVES and id(value) not in self._seen:
            self._seen.add(id(value))
            self._waiting.append((path, value))

    def _compare(self, path: str, value: Any) -> None:
        node, now = self._snapshot.node_of(value), _graph.children(value, self._snapshot.rules)
        before = node.children if node else {CLASS_KEY: None}
        if node is None:
            now[CLASS_KEY] = None
        changed = {key: it for key, it in now.items() if not self._is_same(before, key, it)}
        removed = [key for key in before if key not in now]
        for key, child in now.items():
            if key not in changed:
                self._visit(_join(path, key), child)
        if not changed and not removed:
            return
        if issubclass(type(value), _READ_ONLY) or CLASS_KEY in changed:
            raise Declined(f"loading has changed {_join(path, [*changed, *removed][0])}")
        if isinstance(value, list | set):
            edit = ["fill", [self._encode(_join(path, key), it) for key, it in now.items()]]
        else:
            pairs = [self._encode_pair(path, key, it) for key, it in changed.items()]
            edit = ["update", pairs, [self._encode(path, key) for key in removed]]
        self.edits.append([self._encode(path, value)[0], *edit])

    def _is_same(self, before: dict[Any, Any], key: object, child: object) -> bool:
        if key not in before:
            return False
        if isinstance(old := before[key], Node):
            return self._snapshot.node_of(child) is old
        return old is child or (type(old) is type(child) and old == child)

    def _encode_pair(self, path: str, key: object, value: object) -> list[Any]:
        return [self._encode(path, key), self._encode(_join(path, key), value)]

    def _encode(self, path: str, value: Any) -> Any:
        if type(value) in PRIMITIVES:
            return value
        is_value = issubclass(type(value), torch.dtype | torch.device | enum.Enum)
        if not is_value and (node := self._snapshot.node_of(value)):
            self._visit(path, value)
            return [self._index_of_node(path, node)]
        if id(value) not in self._indexes:
            if id(value) in self._unfinished:
                raise Declined(f"{path} contains itself")
            self._unfinished.add(id(value))
            self._indexes[id(value)] = self._append(self._describe_new(path, value))
        return [self._indexes[id(value)]]

    def _describe_new(self, path: str, value: Any) -> list[Any]:
        kind = type(value)
        if kind in _CONTAINERS:
            items = enumerate(value)
            return [_CONTAINERS[kind], [self._encode(_join(path, n), it) for n, it in items]]
        if kind is dict:
            return ["dict", [self._encode_pair(path, *pair) for pair in value.items()]]
        if kind is torch.dtype:
            return ["dtype", str(value).removeprefix("torch.")]
        if kind is torch.device:
            return ["device", self._kind_of_device(path, value)]
        if issubclass(kind, enum.Enum) and value.name in kind.__members__:
            return ["enum", _class_name(path, kind), value.name]
        if is_tensor(value):
            self._visit(path, value)
            return ["tensor", _class_name(path, kind)]
        if (name := self._snapshot.rules.constant_name(value)) is not None:
            return ["constant", name]
        raise Declined(f"loading has made {path}, a {kind.__name__} that npud cannot rebuild")

    def _index_of_node(self, path: str, node: Node) -> int:
        if node not in self._indexes:
            if node.parent is None:
                self._indexes[node] = self._append(["model"])
            elif type(node.key) in PRIMITIVES:
                parent = self._index_of_node(path, node.parent)
                self._indexes[node] = self._append(["child", parent, node.key])
            else:
                raise Declined(f"{path} is under the key {node.key!r}, which npud cannot store")
        return self._indexes[node]

    def _append(self, entry: list[Any]) -> int:
        self.objects.append(entry)
        return len(self.objects) - 1

    def _kind_of_device(self, path: str, device: torch.device) -> str:
        target = self._snapshot.device
        if device.type == target.type and device.index in (None, target.index):
            return "target"
        if device.type != "cpu":
            raise Declined(f"{path} is on {device}, and the model is on {target}")
        return "cpu"

    def place_tensors(self, model: torch.nn.Module) -> tuple[list[dict[str, Any]], list[Storage]]:
        groups: dict[int, list[tuple[str, torch.Tensor]]] = {}
        for path, tensor in self.tensors:
            if _graph.has_plain_storage(tensor) and not (tensor.is_conj() or tensor.is_neg()):
                groups.setdefault(id(tensor.untyped_storage()), []).append((path, tensor))
            elif not (tensor.is_meta and self._snapshot.node_of(tensor)):
                raise Declined(f"{path} is a {type(tensor).__name__} with no plain memory")

        saved_buffers = {
            id(buffer)
            for module in model.modules()
            for name, buffer in module._buffers.items()
            if name not in module._non_persistent_buffers_set
        }
        entries: list[dict[str, Any]] = []
        storages: dict[str, Storage] = {}
        for group in groups.values():
            (path, first), tensors = group[0], [tensor for _, tensor in group]
            name = path[-900:] if path[-900:] not in storages else f"{path[-900:]}#{len(storages)}"
            has_bytes = first.untyped_storage().nbytes() > 0
            # What the constructor has made may be scratch memory, or have aliases in globals.
            if initial := self._initial_state(tensors):
                is_saved = any(id(tensor) in saved_buffers for tensor in tensors)
                if has_bytes and (is_saved or _graph.checksum(first) != initial.checksum):
                    storages[name] = Storage(name, tensors, is_shared=False)
                    entries.append({"object": self._encode(path, first)[0], "copy": name})
                continue
            device = self._kind_of_device(path, first.device)
            if has_bytes:
                storages[name] = Storage(name, tensors, is_shared=device == "target")
            for path, tensor in group:
                entry = {"object": self._encode(path, tensor)[0], "layout": layout_of(tensor)}
                entry |= {"device": device, "requires_grad": tensor.requires_grad}
                entries.append({**entry, "view": name if has_bytes else None})

        on_host = [it for it in storages.values() if it.tensors[0].device.type == "cpu"]
        size = sum(it.tensors[0].untyped_storage().nbytes() for it in on_host)
        if self._snapshot.device.type != "cpu" and size > _HOST_BYTES:
            raise Declined(
                f"{size >> 20} MiB of the model are on the host, such as {on_host[0].name}"
            )
        return entries, list(storages.values())

    def _initial_state(self, tensors: list[torch.Tensor]) -> _graph.InitialTensor | None:
        """Return None unless all are non-parameters, and view what they viewed before the load."""
        initial = None
        for tensor in tensors:
            node = self._snapshot.node_of(tensor)
            initial = self._snapshot.tensors.get(node) if node else None
            if initial is None or initial.checksum is None or initial.layout != layout_of(tensor):
                return None
            if initial.storage() is not tensor.untyped_storage():
                return None
        return initial


def _check_no_tensor_is_outside(
    snapshot: Snapshot, tensors: list[tuple[str, torch.Tensor]], storages: list[Storage]
) -> None:
    """A warm start would not rebuild a tensor that only a global or a native object holds."""
    known = {id(tensor) for _, tensor in tensors}
    shared = {id(it.tensors[0].untyped_storage()): it for it in storages if it.is_shared}
    bases = [tensor._base for _, tensor in tensors if tensor._base is not None]
    for base in bases:
        # A view keeps its base alive, so the base must move into the set with it.
        if id(base) not in known and (storage := shared.get(id(base.untyped_storage()))):
            storage.tensors.append(base)
        known.add(id(base))
    gc.collect()
    for tensor in _graph.live_tensors(snapshot.device):
        if id(tensor) in known:
            continue
        if storage := shared.get(id(tensor.untyped_storage())):
            raise Declined(f"a tensor outside the model shares the memory of {storage.name}")
        if not snapshot.is_unrelated(tensor.untyped_storage()):
            raise Declined(
                f"loading has left a {tensor.dtype} tensor of shape {tuple(tensor.shape)} "
                "outside the model"
            )


def _class_name(path: str, kind: type) -> list[str]:
    if "<locals>" in kind.__qualname__:
        raise Declined(f"{path} has the local class {kind.__qualname__}")
    return [kind.__module__, kind.__qualname__]


def _join(path: str, key: object) -> str:
    """Parameters and buffers get the names that they have in a state dict."""
    if key in ("_modules", "_parameters", "_buffers"):
        return path
    return f"{path}.{key}" if path else str(key)
