"""A real vLLM in a process of its own, forked from one that has imported it."""

import multiprocessing
import os
import traceback
from dataclasses import dataclass
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from harness import timed
from vllm_serve import run_overrides_once

from .connectors import Connector
from .rounds import Match, wait_for
from .settings import VLLM_BLOCK_TOKENS

CONTEXT = multiprocessing.get_context("forkserver")
CONTEXT.set_forkserver_preload(
    [
        "vllm.entrypoints.llm",
        "vllm.model_executor.models.llama",
        "vllm.v1.attention.backends.cpu_attn",
        "vllm.v1.core.sched.scheduler",
        "vllm.v1.worker.cpu_worker",
    ]
)
KV_BYTES = 512 << 20


@dataclass(frozen=True)
class Answer:
    seconds: float
    cached_tokens: int
    logprobs: dict[int, float]


class EngineError(Exception):
    """What vLLM raised."""


class Engine:
    """Starts in the background. `wait` must come before the other calls."""

    def __init__(self, match: Match, connector: Connector | None) -> None:
        options = {
            "model": match.settings.model,
            "enforce_eager": True,
            "kv_cache_memory_bytes": KV_BYTES,
            "kv_transfer_config": connector and connector.transfer_config(match),
            "max_model_len": max(match.settings.tokens + 1, 1024),
            "skip_tokenizer_init": True,
        }
        self.pipe, theirs = CONTEXT.Pipe()
        log = match.folder / f"{connector.name if connector else 'plain'}-engine.log"
        process = CONTEXT.Process(target=serve, args=(theirs, log, options))
        process.start()
        theirs.close()
        match.cleanup.callback(process.kill)
        assert process.pid
        self.pid = process.pid
        self.computed_blocks = 0

    def receive(self) -> Any:
        result = self.pipe.recv()
        if isinstance(result, EngineError):
            raise result
        return result

    def wait(self) -> None:
        self.token_bytes: int = self.receive()

    def ask(self, tokens: list[int]) -> Answer:
        self.pipe.send(("ask", tokens))
        answer: Answer = self.receive()
        self.computed_blocks += (len(tokens) - answer.cached_tokens) // VLLM_BLOCK_TOKENS
        return answer

    def forget(self, *, connector_too: bool = False) -> None:
        """Empties vLLM's own cache and zeroes the KV, so that only a real load brings it back."""
        self.pipe.send(("forget", connector_too))
        self.receive()


class Inside:
    def __init__(self, options: dict[str, Any]) -> None:
        from vllm import LLM, SamplingParams
        from vllm.platforms import current_platform

        run_overrides_once(current_platform)
        self.llm = LLM(**options)
        self.first_token = SamplingParams(temperature=0, max_tokens=1, logprobs=5, detokenize=False)

    def layers(self) -> Any:
        return self.llm.collective_rpc(lambda worker: worker.model_runner.kv_caches)[0]

    def token_bytes(self) -> int:
        cache = self.llm.llm_engine.vllm_config.cache_config
        tokens: int = cache.num_gpu_blocks * cache.block_size
        return int(sum(layer.nbytes for layer in self.layers())) // tokens

    def ask(self, tokens: list[int]) -> Answer:
        prompt = {"prompt_token_ids": tokens}
        seconds, [output] = timed(
            lambda: self.llm.generate(prompt, self.first_token, use_tqdm=False)
        )
        [logprobs] = output.outputs[0].logprobs
        values = {token: each.logprob for token, each in logprobs.items()}
        return Answer(seconds, output.num_cached_tokens, values)

    def forget(self, connector_too: bool) -> None:
        import torch

        def is_reset() -> bool:
            if self.llm.reset_prefix_cache(reset_connector=connector_too):
                return True
            # A connector may need more steps before it lets go of its blocks.
            self.llm.llm_engine.step()
            return False

        wait_for(is_reset, "the connector to let go of its blocks")
        with torch.inference_mode():
            for layer in self.layers():
                layer.zero_()
        # After a call to its workers, kvrack hashes the weights again at the next request.
        self.ask([0])


def serve(pipe: Connection, log: Path, options: dict[str, Any]) -> None:
    with log.open("w") as file:
        os.dup2(file.fileno(), 1)
        os.dup2(file.fileno(), 2)
    try:
        inside = Inside(options)
        pipe.send(inside.token_bytes())
        while True:
            method, argument = pipe.recv()
            pipe.send(getattr(inside, method)(argument))
    except EOFError:
        pass
    except Exception as error:
        traceback.print_exc()
        pipe.send(EngineError(f"{type(error).__name__}: {error}"))
    os._exit(1)
