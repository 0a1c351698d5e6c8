"""Lists all that a model computes with, without reading its weights.

It runs before every step of the model, so that a change between two steps is seen.
"""

import enum
import functools
import hashlib
import types
import weakref
from typing import Any

import numpy
import torch
import transformers

from kvrack._engines import PROVENANCE
from kvrack.transformers._refusals import refusal

# What every module has, and what says only where a model came from or how it is called.
_IGNORED = frozenset(
    {
        *vars(torch.nn.Module()),
        *PROVENANCE,
        "_is_hf_initialized",
        "_loss_function",
        "_output_capturing_hooks_installed",
        "_weight_conversions",
        "generation_config",
        "name_or_path",
        "peft_config",
        "rope_deltas",
        "warnings_issued",
    }
)
_SCALARS = frozenset({bool, int, float, str, bytes, type(None)})
_OWN_HOOKS = ("kvrack.", "torch.", "transformers.")
# Of objects within objects. Any deeper one counts only by its type.
_DEPTH = 4


def version(tensor: Any) -> int | None:
    """Counts writes, except those through `.data` and those to a tensor of inference mode."""
    return None if tensor.is_inference() else int(tensor._version)


class Survey:
    def __init__(self, model: Any) -> None:
        self.settings: dict[str, Any] = {}
        """The attributes of each module, as plain values. They are the same in any process."""
        self.packages: set[str] = set()
        """The Python modules whose code it runs."""
        self._tensors: list[weakref.ref[Any]] = []
        self._versions: list[tuple[int, int | None]] = []
        self._configs: dict[int, int] = {}
        torch_hooks = torch.nn.modules.module
        _check_hooks("", torch_hooks._global_forward_pre_hooks, torch_hooks._global_forward_hooks)
        modules = dict(model.named_modules())
        self._modules = set(map(id, modules.values()))
        for name, module in modules.items():
            self.settings[name] = self._module(name, module)
        self.arithmetic = _arithmetic(model.device.type)

    def tensors(self) -> list[Any]:
        return [tensor() for tensor in self._tensors]

    def difference(self, other: "Survey") -> str | None:
        """What has changed, as far as that shows without reading the weights."""
        if self.arithmetic != other.arithmetic:
            return "torch's autocast or precision"
        if self.settings != other.settings:
            names = (it for it in self.settings if self.settings[it] != other.settings.get(it))
            name = next(names, "")
            return f"a setting of {name}" if name else "the model's config or structure"
        pairs = zip(self._tensors, other._tensors, strict=True)
        if self._versions != other._versions or any(a() is not b() for a, b in pairs):
            return "a weight or another tensor"
        return None

    def _module(self, name: str, module: Any) -> Any:
        if module.training:
            raise refusal(f"{name or 'it'} is in training mode; call model.eval()")
        if module._forward_pre_hooks or module._forward_hooks:
            _check_hooks(name, module._forward_pre_hooks, module._forward_hooks)
        kind: Any = type(module)
        attributes = vars(module)
        self.packages.update(_packages(kind, kind.forward))
        described = self._attributes(attributes, _DEPTH)
        for held in (module._parameters, module._buffers):
            for key, tensor in held.items():
                described[key] = self._value(tensor, _DEPTH)
        # Qwen's vision models keep the last request's offset of positions on the model.
        if (offsets := attributes.get("rope_deltas")) is not None and offsets.any():
            described["rope_deltas"] = offsets.tolist()
        return kind.__qualname__, described

    def _attributes(self, attributes: dict[str, Any], depth: int) -> dict[str, Any]:
        return {
            key: value if type(value := attributes[key]) in _SCALARS else self._value(value, depth)
            for key in sorted(attributes.keys() - _IGNORED)
        }

    def _value(self, value: Any, depth: int) -> Any:
        if type(value) in _SCALARS:
            return value
        if isinstance(value, torch.Tensor):
            self._tensors.append(weakref.ref(value))
            address = value.data_ptr() if type(value) in (torch.Tensor, torch.nn.Parameter) else 0
            self._versions.append((address, version(value)))
            # A quantized weight may keep its scales in attributes.
            extras = self._attributes(vars(value), depth - 1) if depth else {}
            return value.dtype, value.shape, value.device.type, extras
        if isinstance(value, transformers.PreTrainedConfig):
            return self._config(value)
        if isinstance(value, torch.dtype | enum.Enum):
            return str(value)
        if isinstance(value, torch.device):
            return value.type
        if isinstance(value, torch.nn.Module):
            if id(value) in self._modules:
                return type(value).__qualname__
            # Torch does not list a module that is kept in a plain list.
            self._modules.update(map(id, value.modules()))
            return [self._module(name, module) for name, module in value.named_modules()]
        if isinstance(value, numpy.ndarray | numpy.generic):
            return str(value.dtype), value.shape, hashlib.sha256(value.tobytes()).hexdigest()
        if isinstance(value, functools.partial):
            return self._value([value.func, value.args, value.keywords], depth)
        if isinstance(value, types.MethodType):
            return self._value(value.__func__, depth)
        if isinstance(value, type | types.FunctionType | types.BuiltinFunctionType):
            self.packages.add(str(value.__module__))
            return value.__module__, value.__qualname__
        if depth and isinstance(value, dict):
            return {str(key): self._value(value[key], depth - 1) for key in sorted(value, key=str)}
        if depth and isinstance(value, list | tuple | set | frozenset):
            items = value if isinstance(value, list | tuple) else sorted(value, key=str)
            return [self._value(item, depth - 1) for item in items]
        if depth and not isinstance(value, types.ModuleType):
            return type(value).__qualname__, self._attributes(
                getattr(value, "__dict__", {}), depth - 1
            )
        return type(value).__qualname__

    def _config(self, config: Any) -> Any:
        """Many modules share a config, so only the first has it in full."""
        if id(config) in self._configs:
            return self._configs[id(config)]
        self._configs[id(config)] = len(self._configs)
        described = self._attributes(vars(config), 2 * _DEPTH)
        # On a GPU, `generate` itself goes from one to the other after the prompt.
        if described.get("_experts_implementation_internal") == "batched_mm":
            described["_experts_implementation_internal"] = "grouped_mm"
        return described


@functools.lru_cache(1024)
def _packages(kind: type, forward: Any) -> frozenset[str]:
    """Libraries of faster kernels replace the `forward` of a class."""
    return frozenset(str(getattr(it, "__module__", "")) for it in (*kind.__mro__, forward))


def _check_hooks(name: str, *hooks: dict[int, Any]) -> None:
    for hook in (hook for each in hooks for hook in each.values()):
        if not str(getattr(hook, "__module__", "")).startswith(_OWN_HOOKS):
            what = getattr(hook, "__qualname__", type(hook).__qualname__)
            raise refusal(
                f"{name or 'it'} has the forward hook {what}, which may change the KV; remove it"
            )


def _arithmetic(device_type: str) -> str:
    backends = torch.backends
    matmul = backends.cuda.matmul if device_type == "cuda" else backends.mkldnn.matmul
    precision = "ieee" if matmul.fp32_precision == "none" else matmul.fp32_precision
    if torch.is_autocast_enabled(device_type):
        return f"{precision} matmul, autocast to {torch.get_autocast_dtype(device_type)}"
    return f"{precision} matmul"
