"""Wraps vLLM's engine core, to hear of what it tells no connector."""

import weakref
from collections.abc import Callable
from typing import Any, ClassVar, Self

from kvrack._engines import refusal, wrap

NO_PLUGIN = (
    "vLLM has not loaded kvrack's plugin, which fingerprints the weights as they are loaded; "
    "install kvrack with pip, and if VLLM_PLUGINS is set, add kvrack to it"
)


class Core:
    """The engine core that a scheduler's connector belongs to."""

    _starting: ClassVar["weakref.ref[Any] | None"] = None

    def __init__(self, core: Any) -> None:
        self.vllm = core
        self.is_suspect = False
        """Something has happened that may have changed the weights."""
        self.is_pausing = False
        """The reset that is under way is part of a sleep or a pause, and not the user's own."""
        wrap(core, "collective_rpc", self._suspect)
        wrap(core, "wake_up", self._suspect)
        wrap(core, "_reset_caches", self._pause)

    @classmethod
    def attach(cls, core: Any) -> None:
        """vLLM is about to make this core's scheduler, and with it the connector."""
        cls._starting = weakref.ref(core)

    @classmethod
    def starting(cls) -> Self:
        core, cls._starting = cls._starting and cls._starting(), None
        if core is None:
            raise refusal(NO_PLUGIN)
        return cls(core)

    def ask_ranks(self, method: str, *args: object) -> list[Any]:
        """Calls a method of `Rank` in every worker, after the steps that are under way.

        The answers are in the order of the ranks.
        """
        return list(self.vllm.model_executor.collective_rpc("kvrack_call", args=(method, *args)))

    def _suspect(self, call: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        self.is_suspect = True
        return call(*args, **kwargs)

    def _pause(self, reset: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        self.is_pausing = True
        try:
            return reset(*args, **kwargs)
        finally:
            self.is_pausing = False
