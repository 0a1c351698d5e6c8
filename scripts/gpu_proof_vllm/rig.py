"""What one case works with: its servers, its engines and its rows of the report."""

import contextlib
import random
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from gpu_proof.report import PartReport
from gpu_proof.server import ram, serving

from gpu_proof_vllm import inside, models
from gpu_proof_vllm.engine import Engine

Options = dict[str, Any]
MIB = 1 << 20
GIB = 1 << 30


def prompt(seed: object, tokens: int) -> inside.Prompt:
    return random.Random(str(seed)).choices(range(models.VOCABULARY), k=tokens)


def connector(name: str, **settings: object) -> Options:
    transfer = {"kv_connector": name, "kv_role": "kv_both", "kv_connector_extra_config": settings}
    return {"kv_transfer_config": transfer}


class Rig:
    def __init__(
        self, name: str, folder: Path, is_rehearsal: bool, seconds: int, overrides: Options
    ) -> None:
        self.name, self.is_rehearsal = name, is_rehearsal
        self.turn = threading.Event()
        """Is set when the case may use the GPU. Until then its engines only import vLLM."""
        self.engines: list[Engine] = []
        self._folder, self._seconds, self._overrides = folder, seconds, overrides
        self._servers = contextlib.ExitStack()
        folder.mkdir()
        self.report = PartReport(folder)

    def check(self, name: str, holds: bool, detail: str, **numbers: float) -> None:
        self.report.check(f"[{self.name}] {name}", holds, detail, **numbers)

    def figure(self, name: str, detail: str, **numbers: float) -> None:
        self.report.figure(f"[{self.name}] {name}", detail, **numbers)

    def kvrack(self, capacity: int) -> Options:
        """Starts a server with a RAM tier, and gives the options of an engine that joins it."""
        socket = self._servers.enter_context(serving(self._folder, ram(capacity)))
        return connector("KvrackConnector", socket=socket)

    def engine(self, name: str, has_core_process: bool = True) -> Engine:
        environment = {"VLLM_ENABLE_V1_MULTIPROCESSING": str(int(has_core_process))}
        log = self._folder / f"{len(self.engines)}.log"
        self.engines.append(Engine(name, log, self._seconds, environment))
        return self.engines[-1]

    def start(self, engine: Engine, model: str, options: Options) -> inside.Setup:
        self.turn.wait()
        # Compiling would take minutes, and changes nothing that the connector sees.
        graphs = {
            "mode": 0,
            "cudagraph_mode": "FULL_DECODE_ONLY",
            "cudagraph_capture_sizes": [1, 2, 4, 8, 16, 32, 64],
        }
        defaults: Options = {"max_num_seqs": 64, "compilation_config": graphs}
        if self.is_rehearsal:
            defaults = {"enforce_eager": True, "block_size": 128, "kv_cache_memory_bytes": 64 * MIB}
        options = defaults | options | self._overrides
        setup = engine.call(inside.start, model, engine.log.with_suffix(""), options)
        if setup.device != "cuda" and not self.is_rehearsal:
            raise RuntimeError(f"vLLM runs on {setup.device}; install its build for CUDA")
        return setup

    def start_together(self, model: str, options: dict[Engine, Options]) -> inside.Setup:
        """The first engine's setup goes into the report."""
        with ThreadPoolExecutor() as pool:
            setup, *_ = pool.map(lambda engine: self.start(engine, model, options[engine]), options)
        self.figure("Engine", setup.text)
        return setup

    def close(self) -> None:
        with self._servers:
            for engine in self.engines:
                engine.stop()
            if unclean := [engine.name for engine in self.engines if not engine.wait()]:
                self.check("The engines shut down", False, f"not {', '.join(unclean)}")


def small(kv_bytes: int = 64 * MIB) -> Options:
    """For a small model beside other engines. vLLM would otherwise take all free memory."""
    return {
        "max_model_len": 4096,
        "max_num_batched_tokens": 1024,
        "kv_cache_memory_bytes": kv_bytes,
        "gpu_memory_utilization": 0.05,
    }
