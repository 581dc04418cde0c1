"""A transformers model whose weights are a resident set: load once, and attach afterwards."""

from __future__ import annotations

import json
import logging
import os
import weakref
from collections.abc import Iterator
from typing import Any

import torch
import transformers

from ._client import Client
from ._connect import connect
from ._drafts._draft import Draft
from ._models import Declined, _checkpoint, _weights
from ._models._claim import Slot
from ._names import Name
from ._sets import AttachedSet
from .errors import FailedPreconditionError, InvalidArgumentError, UnimplementedError

__all__ = ["attached_set", "from_pretrained"]

_NAMESPACE = "transformers"
# These say how to fetch files, and do not change the model.
_HUB_OPTIONS = ("revision", "cache_dir", "token", "local_files_only", "trust_remote_code")

_sets: weakref.WeakKeyDictionary[torch.nn.Module, AttachedSet] = weakref.WeakKeyDictionary()


def from_pretrained(
    model_id: str | os.PathLike[str],
    *,
    device: int = 0,
    dtype: torch.dtype | str | None = None,
    model_class: Any = None,
    name: str | Name | None = None,
    client: Client | None = None,
    wait: float = 900,
    attn_implementation: str | None = None,
    **hub_options: Any,
) -> Any:
    """Return a model for inference whose parameters view a set on the visible device `device`.

    The first call loads the checkpoint into the set, and later calls in any process read no weight
    file. A changed checkpoint replaces the set. If another process is loading it, this waits up
    to `wait` seconds.

    `dtype` defaults to the set's, and for a new set to the checkpoint's. Another dtype than the
    set's is an error, because it would need a copy. `model_class` defaults to the architecture in
    the configuration. `hub_options` are `revision`, `cache_dir`, `token`, `local_files_only` and
    `trust_remote_code`.
    """
    if unknown := [key for key in hub_options if key not in _HUB_OPTIONS]:
        raise TypeError(f"from_pretrained does not take {unknown[0]!r}; it takes {_HUB_OPTIONS}")
    source, dtype = os.fspath(model_id), _parse_dtype(dtype)
    config = transformers.AutoConfig.from_pretrained(source, **hub_options)
    if getattr(config, "quantization_config", None):
        message = f"{source} is quantized, and transformers rebuilds such a model while it loads"
        raise UnimplementedError(message, "UNSUPPORTED")
    model_class = model_class or _architecture(config)

    def fingerprint() -> str:
        revision, cache_dir = hub_options.get("revision"), hub_options.get("cache_dir")
        try:
            checkpoint = _checkpoint.identify(source, revision, cache_dir)
        except Declined as error:
            raise InvalidArgumentError(str(error), "INVALID_FIELD") from None
        fields = {"checkpoint": checkpoint, "transformers": transformers.__version__}
        return _checkpoint.fingerprint({**fields, "class": model_class.__name__})

    client = client or connect()
    chip = client.device(device).id
    name = name or Name(f"{_checkpoint.short_name(source)}.chip{chip}", _NAMESPACE)
    name = Name(name) if isinstance(name, str) else name
    # The fingerprint has no dtype, so a set on another chip may hold another dtype.
    log = logging.getLogger(__name__)
    slot = Slot(client, name, chip, fingerprint(), wait, log, may_copy=False)
    if isinstance(claimed := slot.claim(), Draft):
        with claimed:
            loaded = model_class.from_pretrained(source, dtype=dtype or "auto", **hub_options)
            claimed.put({key: tensor for key, _, _, tensor in _tensors_of(loaded)})
            if fingerprint() != slot.fingerprint:
                raise FailedPreconditionError(
                    f"{source} has changed during the load", "SET_CHANGED"
                )
            claimed.commit(metadata=_metadata_of(loaded))
        del loaded
        claimed = client.attach_set(name, fingerprint=slot.fingerprint)

    held = _weights.dtype_named(claimed.metadata["dtype"])
    if dtype not in (None, held):
        claimed.close()
        raise FailedPreconditionError(
            f"the set {name.name} holds {held}, so {dtype} would copy every weight; leave out "
            "`dtype`, evict the set, or choose another `name` for a second set",
            "DTYPE_MISMATCH",
        )
    options = {"dtype": held, "attn_implementation": attn_implementation}
    with torch.device("meta"):
        if hasattr(model_class, "from_config"):
            remote_code = hub_options.get("trust_remote_code")
            model = model_class.from_config(config, trust_remote_code=remote_code, **options)
        else:
            model = model_class._from_config(config, **options)
    _bind(model, claimed)
    if text := claimed.metadata.get("generation_config"):
        model.generation_config = transformers.GenerationConfig.from_dict(json.loads(text))
    _sets[model] = claimed
    return model.eval()


def attached_set(model: torch.nn.Module) -> AttachedSet:
    """The set of a model from `from_pretrained`, for its `lost` and `superseded`."""
    if model not in _sets:
        raise InvalidArgumentError("the model is not from npud's from_pretrained", "INVALID_FIELD")
    return _sets[model]


def _parse_dtype(dtype: torch.dtype | str | None) -> torch.dtype | None:
    if dtype is None or dtype == "auto":
        return None
    return _weights.dtype_named(str(dtype).removeprefix("torch."))


def _architecture(config: Any) -> Any:
    names = getattr(config, "architectures", None) or []
    if len(names) != 1 or not hasattr(transformers, names[0]):
        message = f"the configuration names the architectures {names}; choose a `model_class`"
        raise InvalidArgumentError(message, "MISSING_FIELD")
    return getattr(transformers, names[0])


def _metadata_of(model: Any) -> dict[str, str]:
    metadata = {"dtype": str(model.config.dtype or model.dtype).removeprefix("torch.")}
    if generation := getattr(model, "generation_config", None):
        metadata["generation_config"] = generation.to_json_string()
    return metadata


def _tensors_of(model: torch.nn.Module) -> Iterator[tuple[str, dict[str, Any], str, torch.Tensor]]:
    """A state dict lacks the rotary buffers, and the tensors that are plain attributes."""
    for prefix, module in model.named_modules():
        for holder in (module._parameters, module._buffers, vars(module)):
            for key, value in holder.items():
                if isinstance(value, torch.Tensor):
                    yield f"{prefix}.{key}" if prefix else key, holder, key, value


def _bind(model: torch.nn.Module, attached: AttachedSet) -> None:
    """Parameters are shared. Each process copies the other tensors, which a model may write."""
    bound: dict[object, torch.Tensor] = {}
    for name, holder, key, placeholder in list(_tensors_of(model)):
        if name not in attached or attached[name].shape != placeholder.shape:
            message = f"the set has no tensor {name} of shape {tuple(placeholder.shape)}; evict it"
            raise FailedPreconditionError(message, "FINGERPRINT_MISMATCH")
        entry, is_parameter = attached[name], isinstance(placeholder, torch.nn.Parameter)
        identity = entry.address, entry.dtype, entry.shape, is_parameter
        if identity not in bound and is_parameter:
            bound[identity] = torch.nn.Parameter(entry.torch(), requires_grad=False)
        elif identity not in bound:
            view = entry.torch()
            bound[identity] = torch.empty(view.shape, dtype=view.dtype, device=view.device)
            if view.numel():
                _weights.copy_bytes(bound[identity], view)
        holder[key] = bound[identity]
