"""All that differs between a GPU and a rehearsal, apart from sizes. Only `Gpu` needs a GPU."""

import contextlib
import ctypes
import mmap
import shutil
import subprocess
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import torch

from gpu_proof import driver

GIB = 1 << 30
Work = Callable[[], object]
_T = TypeVar("_T")


class Host:
    """Host memory in place of a device's. Its stream is a list of work that has yet to run."""

    is_rehearsal = True
    device = "cpu"

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        """A scratch folder."""
        self._stream: list[Work] = []

    def size(self, on_gpu: _T, in_rehearsal: _T) -> _T:
        return in_rehearsal if self.is_rehearsal else on_gpu

    def judge(self, holds: bool) -> bool | None:
        """A rehearsal's timings say nothing, so they meet no target and miss none."""
        return None if self.is_rehearsal else holds

    def noise(self, size: int) -> Any:
        return torch.randint(0, 256, (size,), dtype=torch.uint8, device=self.device)

    def facts(self) -> dict[str, str]:
        return {"Device": "none, since this is a rehearsal"}

    def host_buffer(self, size: int) -> Any:
        return torch.zeros(size, dtype=torch.uint8, pin_memory=not self.is_rehearsal)

    def free_bytes(self) -> int:
        return 0

    def map_with_gaps(self, count: int, size: int) -> list[Any]:
        size = -(-size // mmap.PAGESIZE) * mmap.PAGESIZE
        whole = torch.frombuffer(mmap.mmap(-1, 2 * count * size), dtype=torch.uint8)
        parts = list(whole.split(size))
        self.unmap(parts[1::2])
        return parts[::2]

    def unmap(self, tensors: list[Any]) -> None:
        """Any later access to these is a fault."""
        for tensor in tensors:
            span = ctypes.c_void_p(tensor.data_ptr()), ctypes.c_size_t(tensor.numel())
            if ctypes.CDLL(None).mprotect(*span, 0):
                raise OSError("mprotect failed")

    def queue(self, work: Work) -> None:
        self._stream.append(work)

    def queue_slow_kernel(self) -> None:
        """On a GPU it takes about 5 ms, which is many times what a small copy needs to start."""

    def capture(self, work: Work) -> Work:
        """Gives a function that queues `work` as a graph."""
        return lambda: self.queue(work)

    def named_stream(self, is_right: bool) -> contextlib.AbstractContextManager[object]:
        """Within it, a worker follows the engine's stream, or else one that has no work."""
        if is_right:
            self.synchronize()
        return contextlib.nullcontext()

    def synchronize(self) -> None:
        """Waits for the engine's stream."""
        while self._stream:
            self._stream.pop(0)()


class Gpu(Host):
    is_rehearsal = False
    device = "cuda"

    def __init__(self, folder: Path) -> None:
        super().__init__(folder)
        self._driver = driver.Driver()
        self._driver.check_is_real()
        self._idle_stream = torch.cuda.Stream()
        # vLLM does not work on the default stream either.
        torch.cuda.set_stream(torch.cuda.Stream())

    def facts(self) -> dict[str, str]:
        facts = self._driver.facts()
        if shutil.which("nvidia-smi"):
            query = "--query-gpu=driver_version,pcie.link.gen.max,pcie.link.width.max"
            command = ["nvidia-smi", query, "--format=csv,noheader"]
            said = subprocess.run(command, capture_output=True, text=True).stdout
            facts["Driver, PCIe generation and lanes"] = " or ".join(sorted(set(said.splitlines())))
        return facts

    def free_bytes(self) -> int:
        return int(torch.cuda.mem_get_info()[0])

    def map_with_gaps(self, count: int, size: int) -> list[Any]:
        ranges = driver.map_with_gaps(self._driver, count, size)
        tensors = [torch.as_tensor(mapped, device=self.device) for mapped in ranges]
        if [it.data_ptr() for it in tensors] != [it.address for it in ranges]:
            raise RuntimeError("torch has copied the mapped ranges")
        return tensors

    def unmap(self, tensors: list[Any]) -> None:
        for tensor in tensors:
            self._driver.call("cuMemUnmap", tensor.data_ptr(), tensor.numel())

    def queue(self, work: Work) -> None:
        work()

    def queue_slow_kernel(self) -> None:
        torch.cuda._sleep(10_000_000)

    def capture(self, work: Work) -> Work:
        work()
        torch.cuda.synchronize()
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, capture_error_mode="thread_local"):
            work()
        replay: Work = graph.replay
        return replay

    def named_stream(self, is_right: bool) -> contextlib.AbstractContextManager[object]:
        return contextlib.nullcontext() if is_right else torch.cuda.stream(self._idle_stream)

    def synchronize(self) -> None:
        torch.cuda.current_stream().synchronize()


Machine = Host


def machine_for(is_rehearsal: bool, folder: Path) -> Machine:
    torch.set_grad_enabled(False)
    torch.manual_seed(0)
    return Host(folder) if is_rehearsal else Gpu(folder)
