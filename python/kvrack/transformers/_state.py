"""The part of a cache that is not kept for each token: windows, recurrent states and counters.

It is valid only at the length at which it was taken. Its bytes are JSON and the contents of
tensors, and no pickle, since they may come from a store that other hosts write to.
"""

import json
import math
from typing import Any, NamedTuple

import torch

from kvrack.transformers._refusals import refusal

_ALIGNMENT = 16


def aligned(size: int) -> int:
    """Bytes at such an offset can be viewed as any dtype."""
    return size + -size % _ALIGNMENT


class State(NamedTuple):
    description: bytes
    data: Any
    """The bytes of its tensors, as one tensor on the host."""


def pack(holders: list[dict[str, Any]]) -> State:
    """Copies the attributes of some objects."""
    parts, size = [], 0

    def describe(value: Any) -> Any:
        nonlocal size
        if value is None or type(value) in (bool, int, float, str):
            return value
        if isinstance(value, torch.dtype):
            return {"dtype": str(value)}
        if isinstance(value, torch.device):
            return {"device": value.type == "cpu"}
        if type(value) is dict:
            return {"dict": [[describe(key), describe(item)] for key, item in value.items()]}
        if type(value) is list:
            return {"list": [describe(item) for item in value]}
        if type(value) is not torch.Tensor:
            raise refusal(f"its cache holds a {type(value).__name__}, which kvrack cannot store")
        # The order of the axes in memory can decide the order of a sum, and so its last bits.
        strides = torch.empty_like(value, device="meta").stride()
        parts.append((size, value))
        start, size = size, size + aligned(value.nbytes)
        return {"tensor": [start, str(value.dtype), value.shape, strides, value.is_cpu]}

    description = json.dumps([describe(holder) for holder in holders]).encode()
    data = torch.zeros(size, dtype=torch.uint8)
    for start, tensor in parts:
        _view(data, start, tensor.dtype, tensor.shape).copy_(tensor.detach())
    return State(description, data)


def unpack(state: State, devices: list[Any]) -> list[dict[str, Any]]:
    """What was not on the host goes to the device of its object."""

    def build(described: Any, device: Any) -> Any:
        match described:
            case {"dtype": name}:
                return _dtype(name)
            case {"device": is_host}:
                return torch.device("cpu") if is_host else device
            case {"dict": items}:
                return {build(key, device): build(item, device) for key, item in items}
            case {"list": items}:
                return [build(item, device) for item in items]
            case {"tensor": [start, name, shape, strides, is_host]}:
                source = _view(state.data, start, _dtype(name), shape)
                place = "cpu" if is_host else device
                tensor = torch.empty_strided(shape, strides, dtype=source.dtype, device=place)
                return tensor.copy_(source)
        return described

    return [build(*each) for each in zip(json.loads(state.description), devices, strict=True)]


def _dtype(name: str) -> Any:
    return getattr(torch, name.removeprefix("torch."))


def _view(data: Any, start: int, dtype: Any, shape: Any) -> Any:
    return data[start : start + math.prod(shape) * dtype.itemsize].view(dtype).view(shape)
