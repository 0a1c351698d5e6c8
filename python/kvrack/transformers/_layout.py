"""Turns a model's cache into chunks and a state, and back.

A config does not tell what a cache holds, so the layout is learnt by running a few tokens.
"""

import copy
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
import transformers

from kvrack import Error
from kvrack._engines import digest
from kvrack.transformers._refusals import refusal
from kvrack.transformers._state import State, aligned, pack, unpack

# A layer without a window appends each token to these, along the last axis but one.
_PER_TOKEN = ("keys", "values", "indexer_keys", "idx_keys")
_RECURRENT = ("conv_states", "recurrent_states")
# What a cache has before a model runs, what `generate` notes on it, and what `Past` adds.
_NOT_STATE = {*vars(transformers.DynamicCache()), "_is_user_defined", "hit_tokens", "_history"}
_PROBE_TOKENS = 5
# Experts and quantized layers round a token differently beside other tokens, but by less than this.
_ROUNDING = 0.1


class _Column(NamedTuple):
    """The place of one tensor in every chunk."""

    layer: int
    name: str
    heads: tuple[int, ...]
    width: int
    dtype: Any
    start: int
    end: int


class Layout:
    def __init__(self, model: Any, chunk_tokens: int) -> None:
        self._chunk_tokens = chunk_tokens
        self._columns: list[_Column] = []
        self._chunk_bytes = 0
        cache = _probe(model, None)
        self._devices = [_device(it, model.device) for it in (*cache.layers, cache)]
        for number, layer in enumerate(cache.layers):
            for name in () if getattr(layer, "is_sliding", False) else _PER_TOKEN:
                self._add_column(number, name, getattr(layer, name, None))
        self._constants = self.state(cache)
        longer = _probe(model, copy.deepcopy(cache))
        if longer.get_seq_length() != 2 * _PROBE_TOKENS:
            raise refusal("its cache does not grow by one entry for each token")
        self.has_state = bool(
            len(self._constants.data)
            or self.state(longer).description != self._constants.description
        )
        """Whether a hit needs more than chunks."""
        _check_causal(model, cache)
        _check_continues(model, cache, longer)
        self.name = "transformers " + digest([self._columns, self._constants.description])

    def empty_chunks(self, count: int) -> Any:
        """A model with only windows has chunks of one byte, which say that a prefix was seen."""
        device, *others = set(self._devices)
        place = device if device.type == "cuda" and not others else "cpu"
        return torch.zeros(count, max(self._chunk_bytes, 1), dtype=torch.uint8, device=place)

    def chunks(self, cache: Any, count: int) -> Any:
        chunks = self.empty_chunks(count)
        for column in self._columns:
            tensor = getattr(cache.layers[column.layer], column.name).detach()
            if tensor.dtype != column.dtype:
                raise refusal(f"its {column.name} were {column.dtype}, and are now {tensor.dtype}")
            self._view(chunks, column).copy_(self._split(tensor, count))
        return chunks

    def state(self, cache: Any) -> State:
        holders = [dict(vars(layer)) for layer in cache.layers]
        for column in self._columns:
            del holders[column.layer][column.name]
        own = {name: value for name, value in vars(cache).items() if name not in _NOT_STATE}
        return pack([*holders, own])

    def restore(self, cache: Any, chunks: Any, state: State | None) -> None:
        """Fills a new cache."""
        attributes = unpack(state or self._constants, self._devices)
        for column in self._columns:
            shape = (*column.heads, len(chunks) * self._chunk_tokens, column.width)
            tensor = torch.empty(shape, dtype=column.dtype, device=self._devices[column.layer])
            self._split(tensor, len(chunks)).copy_(self._view(chunks, column))
            attributes[column.layer][column.name] = tensor
        for holder, values in zip((*cache.layers, cache), attributes, strict=True):
            vars(holder).update(values)

    def _add_column(self, layer: int, name: str, tensor: Any) -> None:
        if tensor is None or tensor.dim() < 3 or not tensor.numel():
            return
        *heads, length, width = tensor.shape
        if length == _PROBE_TOKENS:
            start = self._chunk_bytes
            end = start + math.prod(heads) * self._chunk_tokens * width * tensor.itemsize
            self._columns.append(
                _Column(layer, name, tuple(heads), width, tensor.dtype, start, end)
            )
            self._chunk_bytes = aligned(end)

    def _view(self, chunks: Any, column: _Column) -> Any:
        values = chunks[:, column.start : column.end].view(column.dtype)
        return values.unflatten(1, (*column.heads, self._chunk_tokens, column.width))

    def _split(self, tensor: Any, count: int) -> Any:
        """A view of its first `count` chunks, with the chunk as the first axis."""
        whole = tensor.narrow(-2, 0, count * self._chunk_tokens)
        return whole.unflatten(-2, (count, self._chunk_tokens)).movedim(-3, 0)


def tensors_in(value: Any) -> Iterator[Any]:
    if isinstance(value, torch.Tensor):
        yield value
    elif isinstance(value, dict):
        for item in value.values():
            yield from tensors_in(item)


def _device(holder: Any, default: Any) -> Any:
    devices = (tensor.device for tensor in tensors_in(vars(holder)) if tensor.dim())
    return next(devices, default)


def _probe(model: Any, cache: Any, step: int = 1) -> Any:
    """Runs a few tokens more, on a new cache if there is none. Each `step` has the same first."""
    ids = 3 + step * torch.arange(_PROBE_TOKENS, device=model.device)[None]
    try:
        if cache is None:
            cache = transformers.DynamicCache(config=model.config)
        with torch.no_grad():
            model(input_ids=ids, past_key_values=cache, use_cache=True)
        cache.get_seq_length()
    except (Error, torch.OutOfMemoryError):
        raise
    except Exception as error:
        raise refusal(f"it does not run with a DynamicCache: {error}") from error
    return cache


def _check_causal(model: Any, cache: Any) -> None:
    """Not every model declares it. The second layer is the first to show what a token has seen."""
    if len(cache.layers) < 2 or getattr(cache.layers[1], "values", None) is None:
        return
    both = cache, _probe(model, None, step=2)
    first, second = (it.layers[1].values[..., :1, :].float() for it in both)
    is_whole = cache.layers[1].values.shape[-2] == _PROBE_TOKENS
    if is_whole and (first - second).norm() > _ROUNDING * first.norm():
        raise refusal("its attention is not causal, so KV depends on later tokens")


def _check_continues(model: Any, cache: Any, longer: Any) -> None:
    """Some recurrent layers start again from zero when they are given more than one token."""
    for name in _RECURRENT:
        changed = copy.deepcopy(cache)
        states = [it for layer in changed.layers for it in tensors_in(getattr(layer, name, None))]
        states = [it for it in states if it.is_floating_point()]
        for state in states:
            state.add_(1)
        if states and all(map(torch.equal, _contents(_probe(model, changed)), _contents(longer))):
            raise refusal(f"transformers ignores its cached {name} when a prompt continues")


def _contents(cache: Any) -> Iterator[Any]:
    return (tensor for layer in cache.layers for tensor in tensors_in(vars(layer)))
