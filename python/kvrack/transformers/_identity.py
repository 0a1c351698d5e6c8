"""All that changes the KV of a prompt, taken from what the model holds. No path is part of it."""

import functools
from importlib import metadata
from typing import Any

import torch
import transformers

from kvrack._engines import digest
from kvrack._hashing import UnreadableError, start_checksum, threads
from kvrack._processor import processor
from kvrack._weights import source_hash
from kvrack.transformers._refusals import refusal
from kvrack.transformers._survey import Survey

# transformers computes with these wherever they are installed, or where a config asks for them.
_KERNELS = (
    "bitsandbytes",
    "causal-conv1d",
    "fla-core",
    "flash-attn",
    "kernels",
    "mamba-ssm",
    "torchao",
)


def weights(survey: Survey) -> str:
    """Reads every parameter and buffer, and any other tensor that a module holds."""
    with threads() as pool:
        try:
            checksums = [start_checksum(tensor, pool) for tensor in survey.tensors()]
        except UnreadableError as error:
            raise refusal(f"{error}, as a model does whose weights are offloaded") from None
        return digest([checksum().hex() for checksum in checksums])


def fields(model: Any, survey: Survey, weights: str) -> dict[str, str]:
    sources = [source_hash(it) for it in survey.packages if it.partition(".")[0] != "torch"]
    devices = {tensor.device for tensor in survey.tensors()}
    processors = " ".join(sorted(set(map(_processor, devices))))
    return {
        "weights": weights,
        "config": digest([survey.settings, sorted(sources)]),
        "engine": _versions(),
        "dtype": f"{model.dtype} with {survey.arithmetic}".replace("torch.", ""),
        "attention": f"{model.config._attn_implementation} on {processors}",
    }


def _processor(device: Any) -> str:
    return processor(device.type, device.index) if device.type in ("cpu", "cuda") else device.type


@functools.cache
def _versions() -> str:
    kernels = (
        f"{it} {each.version}" for it in _KERNELS for each in metadata.distributions(name=it)
    )
    engine = f"transformers {transformers.__version__}", f"torch {torch.__version__}"
    return ", ".join([*engine, *sorted(set(kernels))])
