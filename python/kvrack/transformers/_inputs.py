"""Checks that the KV of a call to a model depends on nothing but its tokens."""

from collections.abc import Mapping
from typing import Any

import torch

from kvrack import InputError

# They choose what a call returns.
_HARMLESS = {
    "labels",
    "logits_to_keep",
    "output_attentions",
    "output_hidden_states",
    "output_router_logits",
    "past_key_values",
    "return_dict",
    "use_cache",
}
# The longest prompt of any chain.
_MOST_TOKENS = 16 << 20


def tokens_of(inputs: Mapping[str, Any], start: int, model_type: str) -> list[int]:
    """The tokens of a call that follows `start` cached ones."""
    if inputs.get("use_cache") is False:
        raise InputError(
            "use_cache is off, so past_key_values would be misread; pass use_cache=True"
        )
    others = {name: value for name, value in inputs.items() if name not in _HARMLESS}
    ids = others.pop("input_ids", None)
    mask = others.pop("attention_mask", None)
    positions = [others.pop(name, None) for name in ("position_ids", "cache_position")]
    for name, value in others.items():
        if not _is_blank(name, value, model_type):
            raise InputError(
                f"{name} may change the KV, and kvrack names KV by its tokens alone; "
                "run this request without kvrack"
            )
    tokens = _one_sequence(ids)
    end = start + len(tokens)
    if mask is not None and not (isinstance(mask, torch.Tensor) and mask.dim() == 2 and mask.all()):
        raise InputError(
            "attention_mask must be a row of ones; kvrack serves no padding and no custom mask"
        )
    is_aligned = all(given is None or _counts(given, start, end) for given in positions)
    if not is_aligned or (mask is not None and mask.shape != (1, end)):
        raise InputError(
            f"the mask must cover {end} tokens, and the positions must go from {start} to "
            f"{end - 1}, since past_key_values holds {start}; give generate the whole prompt, and "
            "use neither assisted generation nor prefill_chunk_size"
        )
    return tokens


def _one_sequence(ids: Any) -> list[int]:
    if not isinstance(ids, torch.Tensor) or ids.dtype not in (torch.int32, torch.int64):
        kind = ids.dtype if isinstance(ids, torch.Tensor) else type(ids).__name__
        raise InputError(
            f'input_ids is of type {kind}; give a tensor of integers, as return_tensors="pt" does'
        )
    if ids.dim() == 1:
        raise InputError("input_ids has no axis for the batch; give input_ids[None]")
    if ids.dim() != 2 or len(ids) != 1 or not 0 < ids.shape[1] <= _MOST_TOKENS:
        raise InputError(
            f"input_ids has the shape {tuple(ids.shape)}; kvrack serves one sequence of 1 to "
            f"{_MOST_TOKENS} tokens, so no batch, beam search or num_return_sequences"
        )
    tokens: list[int] = ids[0].tolist()
    return tokens


def _is_blank(name: str, value: Any, model_type: str) -> bool:
    if value is None or (isinstance(value, dict) and not value):
        return True
    # Here zero marks text. Other models give token_type_ids an embedding or a mask of their own.
    marks_media = name == "mm_token_type_ids" or (
        name == "token_type_ids" and model_type in ("gemma3", "gemma3n")
    )
    return marks_media and isinstance(value, torch.Tensor) and not value.any()


def _counts(positions: Any, start: int, end: int) -> bool:
    """A multimodal rope has several rows of positions, which are equal for text."""
    if not isinstance(positions, torch.Tensor) or positions.shape[-1:] != (end - start,):
        return False
    return bool((positions == torch.arange(start, end, device=positions.device)).all())
