"""The Python objects that a model consists of, as they are before its weights are loaded."""

from __future__ import annotations

import collections
import dataclasses
import functools
import gc
import hashlib
import itertools
import types
import weakref
import zlib
from collections.abc import Callable, Hashable, Iterator, Mapping
from typing import Any

import torch

from .._tensors import _pieces

PRIMITIVES = (type(None), bool, int, float, str)
CLASS_KEY = "__class__"
# The objects of these packages hold no weights, and some of them lead to most of the process.
_OPAQUE_PACKAGES = ("logging", "threading", "asyncio", "concurrent", "torch", "transformers")


@dataclasses.dataclass(frozen=True)
class Rules:
    """What an engine knows about its own objects."""

    opaque_packages: tuple[str, ...] = ()
    """Their objects are not searched, unless they are modules of the model."""
    constants: Mapping[str, object] = dataclasses.field(default_factory=dict)
    """Objects that every process has, and that loading may put into the model."""
    constant_name: Callable[[object], str | None] = lambda _: None
    """The name of the constant that does the same as this new object, if there is one."""


def is_tensor(value: object) -> bool:
    """`isinstance` would ask a proxy object for its class, which can run any code."""
    return issubclass(type(value), torch.Tensor)


def has_plain_storage(tensor: torch.Tensor) -> bool:
    is_wrapper = type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__
    return tensor.layout == torch.strided and not (is_wrapper or tensor.is_meta)


def layout_of(tensor: torch.Tensor) -> list[Any]:
    dtype = str(tensor.dtype).removeprefix("torch.")
    return [dtype, list(tensor.shape), list(tensor.stride()), tensor.storage_offset()]


def checksum(tensor: torch.Tensor) -> int:
    return functools.reduce(lambda crc, it: zlib.crc32(it.data, crc), _pieces.of_storage(tensor), 0)


def live_tensors(device: torch.device) -> Iterator[torch.Tensor]:
    """Every tensor of this process that has memory on this kind of device."""
    classes = [torch.Tensor]
    for kind in classes:
        classes += kind.__subclasses__()
    # An engine has millions of objects, so no Python code may run for each of them.
    objects, class_ids = gc.get_objects(), set(map(id, classes))
    is_selected = map(class_ids.__contains__, map(id, map(type, objects)))
    for value in itertools.compress(objects, is_selected):
        if has_plain_storage(value) and value.device.type == device.type and value.numel():
            yield value


def signature(model: torch.nn.Module) -> str:
    """A digest of the model's structure. Two models that were built alike have the same one."""
    parts: list[object] = []
    for name, module in model.named_modules():
        parts.append((name, type(module).__qualname__))
        for key, tensor in (*module._parameters.items(), *module._buffers.items()):
            parts.append(key if tensor is None else (key, tensor.dtype, tuple(tensor.shape)))
    return hashlib.sha256(repr(parts).encode()).hexdigest()


def children(value: Any, rules: Rules) -> dict[Any, Any]:
    """The objects that `value` refers to, by their key, index or attribute name."""
    kind: Any = type(value)
    if issubclass(kind, dict):
        return dict(value)
    if issubclass(kind, list | tuple | collections.deque):
        return dict(enumerate(value))
    if issubclass(kind, set | frozenset):
        return {it if type(it) in PRIMITIVES else (id(it),): it for it in value}
    if issubclass(kind, type):
        return _class_attributes(value)
    if kind is types.MethodType:
        return {"__self__": value.__self__}
    if kind is functools.partial:
        return {"func": value.func, "args": value.args, "keywords": value.keywords}
    if kind is types.FunctionType:
        return {**dict(_cells(value)), "__defaults__": value.__defaults__}
    if not kind.__dictoffset__ or _is_opaque(kind, rules.opaque_packages):
        return {}
    return {**vars(value), CLASS_KEY: kind}


def _cells(function: types.FunctionType) -> Iterator[tuple[str, object]]:
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        try:
            yield name, cell.cell_contents
        except ValueError:
            continue


def _is_in(kind: type, packages: tuple[str, ...]) -> bool:
    return f"{kind.__module__}.".startswith(tuple(f"{package}." for package in packages))


@functools.cache
def _is_opaque(kind: type, packages: tuple[str, ...]) -> bool:
    if issubclass(kind, torch.nn.Module | torch.Tensor):
        return False
    is_listed = any(_is_in(base, _OPAQUE_PACKAGES + packages) for base in kind.__mro__)
    return is_listed or issubclass(kind, types.ModuleType)


def _class_attributes(kind: type) -> dict[str, object]:
    bases = [it for it in reversed(kind.__mro__) if not _is_in(it, ("builtins", "enum", "torch"))]
    return {
        name: value
        for base in bases
        for name, value in vars(base).items()
        if not (name.startswith("__") or callable(value) or hasattr(type(value), "__get__"))
    }


class Node:
    """An object as it was. A tensor is held weakly, so that loading can still free it."""

    __slots__ = ("children", "get", "key", "parent")

    def __init__(self, value: object, parent: Node | None, key: object) -> None:
        self.get: Callable[[], object] = weakref.ref(value) if is_tensor(value) else lambda: value
        self.parent, self.key = parent, key
        self.children: dict[Any, object] = {}


@dataclasses.dataclass(frozen=True)
class InitialTensor:
    storage: weakref.ref[torch.UntypedStorage]
    layout: list[Any]
    checksum: int | None
    """None for a parameter, which is kept in any case."""


class Snapshot:
    """A model that has been built, but not loaded."""

    def __init__(self, model: torch.nn.Module, device: torch.device, rules: Rules) -> None:
        self.device, self.rules, self.signature = device, rules, signature(model)
        self.tensors: dict[Node, InitialTensor] = {}
        self.root = Node(model, None, None)
        self._nodes: dict[Hashable, Node] = {id(model): self.root}
        waiting = collections.deque([(self.root, model)])
        while waiting:
            node, value = waiting.popleft()
            if is_tensor(value) and has_plain_storage(value):
                content = None if isinstance(value, torch.nn.Parameter) else checksum(value)
                storage = weakref.ref(value.untyped_storage())
                self.tensors[node] = InitialTensor(storage, layout_of(value), content)
            for key, child in children(value, rules).items():
                if type(child) not in PRIMITIVES and self.node_of(child) is None:
                    new = self._nodes[_identity(child)] = Node(child, node, key)
                    waiting.append((new, child))
                node.children[key] = child if type(child) in PRIMITIVES else self.node_of(child)

        weights = {id(it.storage()) for it in self.tensors.values() if it.checksum is None}
        storages = (tensor.untyped_storage() for tensor in live_tensors(device))
        self._other_storages = {id(it): weakref.ref(it) for it in storages if id(it) not in weights}

    def node_of(self, value: object) -> Node | None:
        node = self._nodes.get(_identity(value))
        return node if node and node.get() is not None else None

    def is_unrelated(self, storage: torch.UntypedStorage) -> bool:
        """Whether the storage existed before the load, and was not a parameter's."""
        return (known := self._other_storages.get(id(storage))) is not None and known() is storage


def _identity(value: Any) -> Hashable:
    """Each access to a method makes a new object."""
    is_method = type(value) is types.MethodType
    return (id(value.__self__), id(value.__func__)) if is_method else id(value)
