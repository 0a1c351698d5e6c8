"""The baseline of the timed parts."""

import time
from typing import Any

from gpu_proof.machine import Machine


class PlainCopy:
    """One contiguous copy to pinned memory and one back, which is all that the link can do."""

    def __init__(self, machine: Machine, size: int) -> None:
        self._machine, self._host = machine, machine.host_buffer(size)
        self.source, self.target = machine.noise(size), machine.noise(size)

    def round(self) -> list[float]:
        return [self._copy(self._host, self.source), self._copy(self.target, self._host)]

    def _copy(self, to: Any, source: Any) -> float:
        self._machine.synchronize()
        started = time.perf_counter()
        to.copy_(source, non_blocking=True)
        self._machine.synchronize()
        return time.perf_counter() - started
