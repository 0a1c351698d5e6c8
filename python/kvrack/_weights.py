"""Follows which weights a model of vLLM or SGLang holds.

Both engines hand a checkpoint to a model's `load_weights`, one named tensor after another. The
fingerprint is taken from those tensors, so it is the same however they are later sharded, packed
or quantized. A checksum of the model's parameters shows writes that went around `load_weights`.
"""

import functools
import hashlib
import secrets
import sys
from collections.abc import Callable, Collection, Generator, Iterable
from pathlib import Path
from typing import Any, Self

from kvrack._engines import digest, wrap
from kvrack._hashing import UnreadableError, start_checksum, threads

_UNKNOWN = "unknown "
# The engine's version stands for their code.
_ENGINE_PACKAGES = ("sglang", "torch", "vllm")

_Named = tuple[str, Any]


def unknown() -> str:
    """A fingerprint that nothing else has, for weights that could be any."""
    return _UNKNOWN + secrets.token_hex(16)


def is_unknown(fingerprint: str) -> bool:
    return fingerprint.startswith(_UNKNOWN)


class Weights:
    """The fingerprint of one model. Make it before the model is loaded, and `start` it after."""

    def __init__(self, model: Any) -> None:
        self.fingerprint = unknown()
        self._model = model
        self._checkpoint_fingerprint = ""
        self._target: Any = None
        self._code = ""
        self._checkpoint_names: frozenset[str] = frozenset()
        self._received: dict[str, bytes] = {}
        self._unprocessed: str | None = None
        self._resident = ""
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
        """If not, the fingerprint covers only this rank's share of the model."""
        return bool(self._checkpoint_names)

    @property
    def is_one_checkpoint(self) -> bool:
        """Whether the latest load or update has replaced every weight, and nothing has since."""
        return self.fingerprint == self._checkpoint_fingerprint

    @property
    def is_outdated(self) -> bool:
        """Whether the weights are known to have changed since the fingerprint was taken."""
        return self._is_updating or self._has_failed or bool(self._received)

    def before_processing(self) -> None:
        """Some loaders write into the parameters themselves. Packing may then empty those."""
        if not self._received:
            self._unprocessed = self._parameters()

    def start(self, target: Self | None = None) -> None:
        """Takes the first fingerprint. A draft leaves out what it shares with its `target`."""
        self._target = target and target._model
        self._code = _code(self._model)
        self._checkpoint_names = frozenset(self._received)
        self._resident = self._parameters()
        if self._received:
            self._conclude_checkpoint()
        elif self._unprocessed or all(each.numel() for each in self._model.parameters()):
            self._conclude([self._code, self._unprocessed, self._resident])
        else:
            self._conclude(None)

    def begin_update(self) -> None:
        if self._received or self._is_updating:
            self.fingerprint = unknown()
        self._received, self._is_updating, self._has_failed = {}, True, False

    def end_update(self, *, is_replacement: bool, is_optional: bool = False) -> None:
        """`is_replacement` says that each tensor of the update has replaced the old one whole.

        `is_optional` says that an update which sent this model no tensor has left it alone.
        """
        self._is_updating = False
        if is_optional and not self._received:
            return
        self._resident = self._parameters()
        is_complete = self.is_from_checkpoint and self._checkpoint_names <= self._received.keys()
        if is_replacement and is_complete:
            self._conclude_checkpoint()
        elif self._received:
            self._conclude([self.fingerprint, self._received, self._resident])
        else:
            self._conclude(None)

    def fail_update(self) -> None:
        self._is_updating = False
        self._conclude(None)

    def refresh(self) -> str:
        """The fingerprint of the weights as they are now. It reads all of the parameters."""
        if self._is_updating:
            self.fingerprint = unknown()
            return self.fingerprint
        before, self._resident = self._resident, self._parameters()
        if self.is_outdated or self._resident != before:
            self._conclude([self.fingerprint, self._received, self._resident])
        return self.fingerprint

    def _conclude_checkpoint(self) -> None:
        self._conclude([self._code, self._received])
        self._checkpoint_fingerprint = self.fingerprint

    def _conclude(self, evidence: object) -> None:
        self.fingerprint = unknown() if evidence is None or self._has_failed else digest(evidence)
        self._received, self._has_failed = {}, False

    def _load(self, load: Callable[..., Any], weights: Iterable[_Named], **options: Any) -> Any:
        hashed = self._hashed(weights)
        try:
            # A model may go over a list twice.
            return load(list(hashed) if isinstance(weights, Collection) else hashed, **options)
        except BaseException:
            self._has_failed = True
            raise
        finally:
            hashed.close()

    def _hashed(self, weights: Iterable[_Named]) -> Generator[_Named, None, None]:
        """Hashes each tensor while the model copies it. Its memory may be reused for the next."""
        with threads() as pool:
            for named in weights:
                name, tensor = named[:2]
                try:
                    checksum = start_checksum(tensor, pool)
                except UnreadableError:
                    self._has_failed, checksum = True, bytes
                try:
                    yield named
                finally:
                    self._received[name] = self._received.get(name, b"") + checksum()

    def _parameters(self) -> str:
        shared = set(map(id, self._target.parameters())) if self._target else set()
        with threads() as pool:
            checksums = {}
            for name, parameter in self._model.named_parameters():
                # One that cannot be read is left out. Updates still reach it by `load_weights`.
                if id(parameter) not in shared:
                    try:
                        checksums[name] = start_checksum(parameter, pool)
                    except UnreadableError:
                        self._has_failed |= not self._checkpoint_names and not self._received
            return digest({name: checksum() for name, checksum in checksums.items()})


def _code(model: Any) -> str:
    """How the model computes: its quantization, and any source that is not the engine's."""
    methods = {
        name: type(module.quant_method).__name__
        for name, module in model.named_modules()
        if hasattr(module, "quant_method")
    }
    owners = {kind.__module__ for module in model.modules() for kind in type(module).__mro__}
    foreign = [owner for owner in owners if owner.partition(".")[0] not in _ENGINE_PACKAGES]
    return digest([methods, sorted(map(_source, foreign))])


@functools.cache
def _source(module: str) -> str:
    path = getattr(sys.modules.get(module), "__file__", None)
    if path is None or not Path(path).is_file():
        return ""
    return hashlib.sha256(Path(path).read_bytes()).hexdigest()
