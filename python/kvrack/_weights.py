"""Follows which weights a model of vLLM or SGLang holds.

Both engines hand a checkpoint to a model's `load_weights`, one named tensor after another. The
fingerprint is taken from those tensors, so it is the same however they are later sharded, packed
or quantized. A checksum of the model's parameters shows writes that went around `load_weights`.
"""

import functools
import hashlib
import secrets
import sys
import zlib
from collections.abc import Callable, Collection, Generator, Iterable
from pathlib import Path
from typing import Any, NamedTuple, Self

import torch

from kvrack._engines import digest, wrap
from kvrack._hashing import UnreadableError, start_checksum, threads

_UNKNOWN = "unknown "
# The engine's version stands for their code.
_ENGINE_PACKAGES = ("sglang", "torch", "vllm")

_PLAIN_METHODS = ("UnquantizedEmbeddingMethod", "UnquantizedLinearMethod")
# They are processed after loading, but derive nothing from unquantized weights.
_PLAIN_MODULES = ("Attention", "ParallelLMHead", "VocabParallelEmbedding")

_Named = tuple[str, Any]


class _Start(NamedTuple):
    """What a model was started with."""

    fingerprint: str
    code: str
    received: dict[str, bytes]
    resident: str


def unknown() -> str:
    """A fingerprint that nothing else has, for weights that could be any."""
    return _UNKNOWN + secrets.token_hex(16)


def is_unknown(fingerprint: str) -> bool:
    return fingerprint.startswith(_UNKNOWN)


class Weights:
    """The fingerprint of one model. Make it before the model is loaded, and `start` it after."""

    def __init__(self, model: Any) -> None:
        self.fingerprint = unknown()
        self.is_outdated = False
        """Whether the weights are known to have changed since the fingerprint was taken."""
        self.is_one_checkpoint = False
        """Whether the latest load or update has replaced every weight, and nothing has since."""
        self._model = model
        self._target: Any = None
        self._share = 0, 1
        self._received: dict[str, bytes] = {}
        self._unprocessed: str | None = None
        self._resident = ""
        self._start = _Start("", "", {}, "")
        self._is_updating = False
        self._has_failed = False
        if hasattr(model, "load_weights"):
            wrap(model, "load_weights", self._load)

    @classmethod
    def of(cls, model: Any) -> Self:
        if "_kvrack_weights" not in vars(model):
            model._kvrack_weights = cls(model)
        weights: Self = model._kvrack_weights
        return weights

    @property
    def is_from_checkpoint(self) -> bool:
        """If not, the fingerprint covers only this rank's parameters."""
        return bool(self._start.received)

    def share_with_ranks(self, rank: int, ranks: int) -> None:
        """All these ranks are handed the same tensors, so each hashes only some of them.

        The caller must then combine their fingerprints.
        """
        self._share = rank, ranks

    def before_processing(self) -> None:
        """Some loaders write into the parameters themselves. Packing may then empty those."""
        if not self._received:
            self._unprocessed = self._parameters()

    def start(self, target: Self | None = None) -> None:
        """Takes the first fingerprint. A draft leaves out what it shares with its `target`."""
        self._target = target and target._model
        code, received, self._resident = _code(self._model), self._received, self._parameters()
        if received:
            self._conclude([code, received], is_one_checkpoint=True)
        elif self._unprocessed or all(each.numel() for each in self._model.parameters()):
            self._conclude([code, self._unprocessed, self._resident])
        else:
            self._conclude(None)
        self._start = _Start(self.fingerprint, code, received, self._resident)

    def begin_update(self) -> None:
        if self._received or self._is_updating:
            self._conclude(None)
        self._is_updating = self.is_outdated = True

    def end_update(self, *, is_replacement: bool, is_optional: bool = False) -> None:
        """`is_replacement` says that each tensor of the update has replaced the old one whole.

        `is_optional` says that an update which sent this model no tensor has left it alone.
        """
        self._is_updating = False
        if is_optional and not self._received:
            self.refresh()
            return
        start, received, self._resident = self._start, self._received, self._parameters()
        if not (is_replacement and start.received and start.received.keys() <= received.keys()):
            self._conclude([self.fingerprint, received, self._resident] if received else None)
        elif _is_plain(self._model) or (
            received == start.received and self._resident == start.resident
        ):
            self._conclude([start.code, received], is_one_checkpoint=True)
        else:
            # Engines do not always pack or derive weights again as they would at a start.
            self._conclude([start.fingerprint, received, self._resident], is_one_checkpoint=True)

    def fail_update(self) -> None:
        self._is_updating = False
        self._conclude(None)

    def refresh(self) -> None:
        """Takes the fingerprint of the weights as they are now. It reads all of the parameters."""
        if self._is_updating:
            if self.is_outdated:
                self.fingerprint, self.is_one_checkpoint = unknown(), False
        else:
            before, self._resident = self._resident, self._parameters()
            if self._received or self._has_failed or self._resident != before:
                self._conclude([self.fingerprint, self._received, self._resident])
        self.is_outdated = False

    def _conclude(self, evidence: object, *, is_one_checkpoint: bool = False) -> None:
        is_known = evidence is not None and not self._has_failed
        self.fingerprint = digest(evidence) if is_known else unknown()
        self.is_one_checkpoint = is_one_checkpoint and is_known
        self._received, self._has_failed, self.is_outdated = {}, False, False

    def _load(
        self, load: Callable[..., Any], weights: Iterable[_Named], *args: Any, **kwargs: Any
    ) -> Any:
        self.is_outdated = True
        hashed = self._hashed(weights)
        try:
            # A model may go over a list twice.
            return load(
                list(hashed) if isinstance(weights, Collection) else hashed, *args, **kwargs
            )
        except BaseException:
            self._has_failed = True
            raise
        finally:
            hashed.close()

    def _hashed(self, weights: Iterable[_Named]) -> Generator[_Named, None, None]:
        """Hashes each tensor while the model copies it. Its memory may be reused for the next."""
        rank, ranks = self._share
        with threads() as pool:
            for named in weights:
                name, tensor = named[:2]
                checksum: Callable[[], bytes] = bytes
                try:
                    if zlib.crc32(name.encode()) % ranks == rank:
                        checksum = start_checksum(tensor, pool)
                except UnreadableError:
                    self._has_failed = True
                try:
                    yield named
                finally:
                    self._received[name] = self._received.get(name, b"") + checksum()

    def _parameters(self) -> str:
        shared = set(map(id, self._target.parameters())) if self._target else set()
        checksums = {}
        with threads() as pool:
            for name, parameter in self._model.named_parameters():
                try:
                    if id(parameter) not in shared:
                        checksums[name] = start_checksum(parameter, pool)
                except UnreadableError:
                    # It can be left out only if a checkpoint tells what it holds.
                    self._has_failed |= not (self.is_from_checkpoint or self._received)
            return digest({name: checksum() for name, checksum in checksums.items()})


def _is_plain(model: Any) -> bool:
    """Whether the model computes with copies of its checkpoint's tensors, and derives none."""
    for module in model.modules():
        method = getattr(module, "quant_method", None)
        if method is not None and type(method).__name__ not in _PLAIN_METHODS:
            return False
        is_processed = hasattr(module, "process_weights_after_loading")
        if is_processed and type(module).__name__ not in _PLAIN_MODULES:
            return False
        attributes = (value for name, value in vars(module).items() if name != "kv_cache")
        if any(isinstance(value, torch.Tensor) and value.numel() > 1 for value in attributes):
            return False
    return True


def _code(model: Any) -> str:
    """How the model computes: its quantization, and any source that is not the engine's."""
    methods = {
        name: type(module.quant_method).__name__
        for name, module in model.named_modules()
        if hasattr(module, "quant_method")
    }
    owners = {kind.__module__ for module in model.modules() for kind in type(module).__mro__}
    foreign = [owner for owner in owners if owner.partition(".")[0] not in _ENGINE_PACKAGES]
    return digest([methods, sorted(map(source_hash, foreign))])


@functools.cache
def source_hash(module: str) -> str:
    """Empty for a module that has no file."""
    path = getattr(sys.modules.get(module), "__file__", None)
    if path is None or not Path(path).is_file():
        return ""
    return hashlib.sha256(Path(path).read_bytes()).hexdigest()
