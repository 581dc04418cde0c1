"""Makes a new model what the recorded model was after its load. `_record` has the format.

Nothing in a description is imported or called. It can only name objects that already exist.
"""

from __future__ import annotations

import contextlib
import enum
import gc
import sys
import weakref
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch

from .._tensors import _storages
from .._tensors._tensor import Tensor
from . import Declined, _graph, _weights
from ._graph import Rules

# A smaller parameter keeps its own memory until it is rebound.
_PLACEHOLDER_BYTES = 64 << 10
_CONTAINERS: dict[str, Callable[[Any], object]]
_CONTAINERS = {"list": list, "tuple": tuple, "set": set, "size": torch.Size}


def replay(
    build: Callable[[], torch.nn.Module],
    description: Mapping[str, Any],
    entries: Mapping[str, Tensor],
    device: torch.device,
    rules: Rules,
) -> torch.nn.Module:
    """Build a model, and bind it to the set's entries."""
    with _placeholders(device) as placeholders:
        model = build()
    try:
        if _graph.signature(model) != description["signature"]:
            raise Declined("the model has other modules or shapes than the set's model had")
        _Replay(model, description, entries, device, rules).run()
    except (LookupError, TypeError, ValueError, RuntimeError, BufferError) as error:
        raise Declined(f"the set's description does not fit the model: {error!r}") from error
    if any(placeholders.unbound()):
        gc.collect()
        if name := next(placeholders.unbound(), None):
            raise Declined(f"the set has no weights for the parameter {name}")
    _weights.release_cached_memory(device)
    return model


class _Placeholders:
    """Makes all large parameters view one scratch storage, so that a model needs no memory.

    The meta device would be simpler. But constructors also compute tables, such as rotary caches,
    and vllm-ascend keeps those in globals.
    """

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self.scratch: torch.Tensor | None = None
        self._parameters: list[tuple[str, weakref.ref[torch.Tensor], int]] = []

    def __call__(self, module: torch.nn.Module, name: str, parameter: torch.Tensor) -> None:
        if parameter.device.type != self._device.type or not _graph.has_plain_storage(parameter):
            return
        size = parameter.nbytes
        is_plain = parameter.is_contiguous() and _storages.format_of(parameter) is None
        if size < _PLACEHOLDER_BYTES or not is_plain:
            return
        if self.scratch is None or self.scratch.nbytes < size:
            self.scratch = _storages.raw(parameter)
        parameter.data = self.scratch[:size].view(parameter.dtype).view(parameter.shape)
        name = f"{type(module).__name__}.{name}"
        self._parameters.append((name, weakref.ref(parameter), parameter.data_ptr()))

    def unbound(self) -> Iterator[str]:
        for name, reference, address in self._parameters:
            if (parameter := reference()) is not None and parameter.data_ptr() == address:
                yield name


@contextlib.contextmanager
def _placeholders(device: torch.device) -> Iterator[_Placeholders]:
    placeholders = _Placeholders(device)
    with torch.nn.modules.module.register_module_parameter_registration_hook(placeholders):
        yield placeholders
    placeholders.scratch = None


class _Replay:
    def __init__(
        self,
        model: torch.nn.Module,
        description: Mapping[str, Any],
        entries: Mapping[str, Tensor],
        device: torch.device,
        rules: Rules,
    ) -> None:
        self._model, self._description, self._entries = model, description, entries
        self._devices, self._rules = {"target": device, "cpu": torch.device("cpu")}, rules
        self._tensors = {it["object"]: it for it in description["tensors"]}
        self._objects: list[Any] = []
        self._children: dict[int, dict[Any, Any]] = {}
        self._storages: dict[str, torch.Tensor] = {}

    def run(self) -> None:
        # All existing objects are found first, because an edit can change the way to them.
        for entry in self._description["objects"]:
            self._objects.append(self._make(entry))
        for index, it in self._tensors.items():
            tensor = self._objects[index]
            if "copy" in it:
                _weights.copy_bytes(tensor, self._entries[it["copy"]].storage().torch())
            elif self._description["objects"][index][0] == "child":
                tensor.requires_grad = False
                tensor.data = self._view(it)
                tensor.requires_grad = it["requires_grad"]
        for index, kind, *arguments in self._description["edits"]:
            if kind == "fill":
                self._fill(self._objects[index], *arguments)
            else:
                self._update(self._objects[index], *arguments)
        _storages.synchronize(self._devices["target"])

    def _make(self, entry: Any) -> object:
        match entry:
            case ["model"]:
                return self._model
            case ["child", parent, key]:
                if parent not in self._children:
                    self._children[parent] = _graph.children(self._objects[parent], self._rules)
                return self._children[parent][key]
            case ["dict", pairs]:
                return {self._value(key): self._value(value) for key, value in pairs}
            case ["dtype", name]:
                return _weights.dtype_named(name)
            case ["device", name]:
                return self._devices[name]
            case ["enum", class_name, name]:
                return _loaded_class(class_name, enum.Enum).__members__[name]
            case ["constant", name]:
                return self._rules.constants[name]
            case ["tensor", class_name]:
                it = self._tensors[len(self._objects)]
                tensor_class = _loaded_class(class_name, torch.Tensor)
                return torch.Tensor._make_subclass(
                    tensor_class, self._view(it), it["requires_grad"]
                )
        return _CONTAINERS[entry[0]](map(self._value, entry[1]))

    def _value(self, value: Any) -> Any:
        return self._objects[value[0]] if isinstance(value, list) else value

    def _view(self, it: Mapping[str, Any]) -> torch.Tensor:
        name, device, (dtype, shape, *_) = it["view"], self._devices[it["device"]], it["layout"]
        if name is None:
            return torch.empty(shape, dtype=_weights.dtype_named(dtype), device=device)
        if name not in self._storages:
            entry = self._entries[name]
            is_shared = it["device"] == "target"
            self._storages[name] = entry.torch() if is_shared else entry.storage().torch().cpu()
        return _weights.view_of(self._storages[name], it["layout"])

    def _fill(self, target: Any, values: list[Any]) -> None:
        if isinstance(target, set):
            target.clear()
            target.update(map(self._value, values))
        else:
            list.__setitem__(target, slice(None), map(self._value, values))

    def _update(self, target: Any, pairs: list[Any], removed: list[Any]) -> None:
        items = target if isinstance(target, dict) else vars(target)
        for key in removed:
            del items[self._value(key)]
        for key, value in pairs:
            items[self._value(key)] = self._value(value)


def _loaded_class(class_name: list[str], base: type) -> Any:
    module, qualified_name = class_name
    found: Any = sys.modules[module]
    for part in qualified_name.split("."):
        found = vars(found)[part]
    if not issubclass(found, base):
        raise TypeError(f"{qualified_name} is no {base.__name__}")
    return found
