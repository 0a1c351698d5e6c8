"""Wraps SGLang's loading and updating of weights, of which it tells a storage backend nothing.

SGLang loads this plugin whether or not it is told to use kvrack. For any other engine the wrappers
hash nothing, and a part that has moved is no error.
"""

import functools
import pkgutil
from collections.abc import Callable
from pathlib import Path
from typing import Any

from sglang.srt import plugins, runtime_context
from sglang.version import __version__

import kvrack
from kvrack._engines import refusal, wrap
from kvrack._hashing import content_hash
from kvrack._weights import Weights, unknown
from kvrack.sglang._engine import ENGINE

_RUNNER = "model_executor.model_runner:ModelRunner"
_UPDATER = "model_executor.model_runner_components.weight_updater:WeightUpdater"
_MEMORY = "managers.scheduler_components.weight_updater:SchedulerWeightUpdaterManager"
# The formats in which an update's tensors go through the model's `load_weights`.
_LOADED_FORMATS = (None, "flattened_bucket")

_Call = Callable[..., Any]


@functools.cache
def install() -> list[str]:
    """Gives the names of the parts that it could not wrap."""
    missing = []
    wrappers: list[tuple[str, str, _Call]] = [
        ("model_loader.loader:", "_initialize_model", _initialize_model),
        (_RUNNER, "load_model", _load_model),
        (_RUNNER, "finalize_startup_weight_load", _load_model),
        (_RUNNER, "forward", _forward),
        (_UPDATER, "update_weights_from_disk", _update_alone),
        (_UPDATER, "update_weights_from_ipc", _update_alone),
        (_UPDATER, "begin_weight_update", _begin_update),
        (_UPDATER, "update_weights_from_tensor", _update_from_tensors),
        (_UPDATER, "end_weight_update", _end_update),
        (_MEMORY, "resume_memory_occupation", _resume_memory),
        ("lora.lora_manager:LoRAManager", "load_lora_weights", _load_adapter),
        ("managers.cache_controller:HiCacheController", "reset", _flush),
    ]
    for owner, name, around in wrappers:
        try:
            wrap(pkgutil.resolve_name(f"sglang.srt.{owner}"), name, around)
        except (AttributeError, ImportError):
            missing.append(f"sglang.srt.{owner.replace(':', '.').rstrip('.')}.{name}")
    return missing


def check() -> None:
    """Raises unless every change of the weights would be heard of."""
    if not install.cache_info().currsize:
        # A process that has loaded no plugins is no engine of SGLang's.
        if plugins._plugins_loaded:
            raise refusal(
                "SGLang has not loaded kvrack's plugin, which follows the weights; install kvrack "
                "with pip, and if SGLANG_PLUGINS is set, add kvrack to it"
            )
    elif missing := install():
        raise kvrack.ConfigError(
            f"kvrack {kvrack.__version__} cannot serve SGLang {__version__}, which lacks "
            f"{', '.join(missing)}. Upgrade kvrack, or install SGLang 1.0."
        )


def _is_configured() -> bool:
    """Whether SGLang was started with kvrack. A backend can also be attached later."""
    memory = runtime_context.get_memory()
    extra = str(memory.hicache_storage_backend_extra_config)
    if memory.hicache_storage_backend != "dynamic":
        return False
    return b"kvrack" in Path(extra[1:]).read_bytes() if extra[:1] == "@" else "kvrack" in extra


def _initialize_model(initialize: _Call, *args: Any, **kwargs: Any) -> Any:
    model = initialize(*args, **kwargs)
    if _is_configured():
        Weights.of(model)
    return model


def _load_model(load: _Call, runner: Any, *args: Any, **kwargs: Any) -> Any:
    result = load(runner, *args, **kwargs)
    ENGINE.note_loaded(runner)
    return result


def _forward(forward: _Call, *args: Any, **kwargs: Any) -> Any:
    ENGINE.note_kv()
    return forward(*args, **kwargs)


def _update_alone(update: _Call, updater: Any, *args: Any, **kwargs: Any) -> Any:
    """An update that needs no `begin_weight_update`, though it may come after one."""
    model = updater.get_model()
    if ENGINE.is_updating(model):
        return update(updater, *args, **kwargs)
    ENGINE.begin_update(model)
    is_done = False
    try:
        result = update(updater, *args, **kwargs)
        is_done = result[0]
    finally:
        ENGINE.end_update(model, is_done)
    return result


def _begin_update(begin: _Call, updater: Any, *args: Any, **kwargs: Any) -> Any:
    ENGINE.begin_update(updater.get_model())
    return begin(updater, *args, **kwargs)


def _update_from_tensors(update: _Call, updater: Any, *args: Any, **kwargs: Any) -> Any:
    """SGLang calls this only between `begin_weight_update` and its end."""
    load_format = args[1] if len(args) > 1 else kwargs.get("load_format")
    if load_format not in _LOADED_FORMATS:
        ENGINE.note_direct_write(updater.get_model())
    return _update_alone(update, updater, *args, **kwargs)


def _end_update(end: _Call, updater: Any, *args: Any, **kwargs: Any) -> Any:
    error = end(updater, *args, **kwargs)
    ENGINE.end_update(updater.get_model(), error is None)
    return error


def _resume_memory(resume: _Call, manager: Any, *args: Any, **kwargs: Any) -> Any:
    """Weights that were released come back as noise, unless SGLang has kept a copy."""
    were_released = "weights" in manager.offload_tags
    reply = resume(manager, *args, **kwargs)
    if were_released and "weights" not in manager.offload_tags:
        ENGINE.refresh()
    return reply


def _load_adapter(load: _Call, manager: Any, reference: Any, *args: Any, **kwargs: Any) -> Any:
    result = load(manager, reference, *args, **kwargs)
    # An adapter that is loaded at run time gets a random id, so its keys are never used again.
    if reference.lora_id == reference.deterministic_id(reference.lora_name, reference.lora_path):
        adapter = manager.loras[reference.lora_id]
        ENGINE.note_adapter(reference.lora_id, _hash(adapter) if _is_configured() else unknown())
    return result


def _hash(adapter: Any) -> str:
    layers = [layer.weights for layer in adapter.layers]
    embeddings = [adapter.embedding_layers, adapter.added_tokens_embeddings]
    return content_hash([adapter.scaling, layers, embeddings]).hex()


def _flush(reset: _Call, *args: Any, **kwargs: Any) -> Any:
    result = reset(*args, **kwargs)
    ENGINE.note_flush()
    return result
