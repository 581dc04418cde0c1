"""The model loader, and the hooks in a worker that uses it."""

from __future__ import annotations

import contextlib
import functools
import logging
import time
import weakref
from collections.abc import Callable
from typing import Any

import torch

from .._connect import connect
from .._models import _cache, _checkpoint
from .._models._claim import Slot
from .._models._resident import Resident
from .._names import Name
from ..errors import FailedPreconditionError
from . import _budget, _compat
from ._options import LOAD_FORMAT, NAMESPACE, Options

# vLLM prints only the loggers under its own.
_log = logging.getLogger("vllm.npud")
_residents: weakref.WeakKeyDictionary[torch.nn.Module, Resident] = weakref.WeakKeyDictionary()


class NpudModelLoader(_compat.DefaultModelLoader):  # type: ignore[misc]
    """vLLM's default loader, which runs only if no resident set has its result."""

    def __init__(self, load_config: Any) -> None:
        self.options = Options.parse(load_config.model_loader_extra_config)
        self.on_built: Callable[[torch.nn.Module], None] | None = None
        super().__init__(_compat.for_default_loader(load_config, self.options.others))

    def load_weights(self, model: torch.nn.Module, model_config: Any) -> None:
        if self.on_built:
            self.on_built(model)
        super().load_weights(model, model_config)

    def load_from_files(self, vllm_config: Any, model_config: Any, prefix: str) -> torch.nn.Module:
        return super().load_model(vllm_config=vllm_config, model_config=model_config, prefix=prefix)

    def load_model(self, vllm_config: Any, model_config: Any, prefix: str = "") -> torch.nn.Module:
        started = time.perf_counter()
        model, resident, problem = self._load_once(_Engine(self, vllm_config, model_config, prefix))
        if model is None or resident is None:
            if self.options.required:
                message = f"npud is required, but cannot keep this model: {problem}"
                raise FailedPreconditionError(message, "MODEL_DECLINED")
            _log.warning("npud keeps nothing, and the engine runs without it: %s", problem)
            if model is None:
                model = self.load_from_files(vllm_config, model_config, prefix)
            return model

        action = "attached" if resident.was_attached else "loaded the checkpoint into"
        seconds = time.perf_counter() - started
        _log.info("npud %s the set %s in %.3f s", action, resident.slot.name.name, seconds)
        if not resident.outlives_daemon:
            _log.warning("npud runs without keepers, so this engine will stop with the daemon")
        for module in model.modules():
            resident.refuse(module, ["load_weights"])
        resident.watch(model)
        if resident.was_attached and self.options.verify:
            resident.start_verifying()
        _residents[model] = resident
        return model

    def _load_once(self, engine: _Engine) -> _cache.Outcome:
        if feature := _compat.writing_feature(engine.vllm_config):
            return _cache.Outcome(None, problem=f"{feature} would change weights that are shared")
        try:
            with _compat.first_rank_first():
                slot = engine.slot()
                claimed = slot.claim()
        except Exception as error:
            return _cache.Outcome(None, problem=_cache.explain(error))
        return _cache.load(slot, claimed, engine)


class _Engine:
    """One load of one model, as `_cache` needs it."""

    rules = _compat.RULES

    def __init__(
        self, loader: NpudModelLoader, vllm_config: Any, model_config: Any, prefix: str
    ) -> None:
        self._loader, self._options, self._prefix = loader, loader.options, prefix
        self.vllm_config, self._model_config = vllm_config, model_config
        self.device, self._device_index = _compat.target_device(vllm_config)
        self._unregister = _compat.note_registered_layers(vllm_config)

    @functools.cached_property
    def _settings(self) -> dict[str, object]:
        """Building a model can change its configuration, so this is read only once."""
        fields = _compat.fingerprint_fields(self.vllm_config, self._model_config)
        return {**fields, "format": _cache.FORMAT, "prefix": self._prefix}

    def slot(self) -> Slot:
        client = connect(self._options.socket)
        chip = client.device(self._device_index).id
        target, is_draft = _compat.role(self.vllm_config, self._model_config)
        name = self._options.set_name(target, chip) + (".draft" if is_draft else "")
        return Slot(
            client, Name(name, NAMESPACE), chip, self.fingerprint(), self._options.wait, _log
        )

    def fingerprint(self) -> str:
        checkpoint = self._options.checkpoint
        checkpoint = checkpoint or _compat.checkpoint(self._model_config, self._loader.load_config)
        return _checkpoint.fingerprint({**self._settings, "checkpoint": checkpoint})

    def build(self) -> torch.nn.Module:
        return _compat.build_model(self.vllm_config, self._model_config, self._prefix)

    def load(self, on_built: Callable[[torch.nn.Module], None]) -> torch.nn.Module:
        self._loader.on_built = on_built
        try:
            return self._loader.load_from_files(self.vllm_config, self._model_config, self._prefix)
        finally:
            self._loader.on_built = None

    def forget(self) -> None:
        self._unregister()


@functools.cache
def install() -> None:
    """vLLM has no hook before a worker measures its memory, so this wraps that step."""
    _compat.register_model_loader(LOAD_FORMAT)(NpudModelLoader)
    init_device = _compat.WorkerWrapperBase.init_device

    @functools.wraps(init_device)
    def init_device_with_npud(wrapper: Any) -> Any:
        config = wrapper.vllm_config
        if config is None or config.load_config.load_format != LOAD_FORMAT:
            return init_device(wrapper)
        options = Options.parse(config.load_config.model_loader_extra_config)
        with contextlib.ExitStack() as stack:
            if _compat.is_on_npu() and not _compat.writing_feature(config):
                arguments = _compat.MemorySnapshot, options, config.model_config.model
                stack.enter_context(_budget.counting_sets_as_free(*arguments))
            result = init_device(wrapper)
        _guard_after_warm_up(wrapper.worker, options)
        return result

    _compat.WorkerWrapperBase.init_device = init_device_with_npud


def _guard_after_warm_up(worker: Any, options: Options) -> None:
    warm_up = getattr(worker, _compat.WARM_UP_METHOD)

    @functools.wraps(warm_up)
    def warm_up_and_guard(*args: Any, **kwargs: Any) -> Any:
        result = warm_up(*args, **kwargs)
        for resident in list(_residents.values()):
            for target in (worker, worker.model_runner):
                resident.refuse(target, _compat.WRITING_METHODS)
            if resident.was_attached:
                resident.finish_verifying()
            elif options.verify:
                # This finds a model that uses one of its weights as scratch memory.
                resident.start_verifying()
        return result

    setattr(worker, _compat.WARM_UP_METHOD, warm_up_and_guard)
