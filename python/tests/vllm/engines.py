"""Real vLLM engines, each in a process that is forked from one that has imported vLLM."""

import importlib.metadata
import multiprocessing
import os
import random
import signal
import traceback

import inside

# scripts/test runs this folder a second time, with scripts/newest-vllm's folder on the path.
IS_NEWEST = not importlib.metadata.version("vllm").startswith("0.32.")

ENVIRONMENT = {
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "HF_HUB_OFFLINE": "1",
    "AWS_EC2_METADATA_DISABLED": "true",
    "VLLM_HOST_IP": "127.0.0.1",
    "VLLM_LOOPBACK_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "TORCH_COMPILE_DISABLE": "1",
    # Logprobs are the same, bit for bit, only with the same number of threads.
    "OMP_NUM_THREADS": "1",
    "TRITON_INTERPRET": str(int(IS_NEWEST)),
    "UCX_NET_DEVICES": "lo",
    "UCX_TLS": "tcp,self",
    "VLLM_NIXL_SIDE_CHANNEL_HOST": "127.0.0.1",
}
PRELOADED = [
    "vllm.entrypoints.llm",
    "vllm.model_executor.models.gemma3",
    "vllm.model_executor.models.llama",
    "vllm.model_executor.models.llava",
    "vllm.model_executor.models.qwen3_5",
    "vllm.v1.worker.cpu_worker",
    "vllm.v1.attention.backends.cpu_attn",
    "vllm.v1.core.sched.scheduler",
    "transformers.models.llama.modeling_llama",
]
CONTEXT = multiprocessing.get_context("forkserver")
CONTEXT.set_forkserver_preload(PRELOADED)
# Only a hang takes this long.
PATIENCE = 400

# Two blocks. Most tests count in these, and some make it the size of a chunk.
CHUNK = 256


def prompt(seed, tokens=800):
    return random.Random(seed).choices(range(1024), k=tokens)


class Failed(Exception):
    """What an engine's process raised, with its traceback."""


class Process:
    """Calls functions in a process of its own.

    `process.name(...)` calls one of `inside`, and `process.run(function, ...)` any other.
    """

    def __init__(self):
        self._pipe, theirs = CONTEXT.Pipe()
        self._process = CONTEXT.Process(target=_serve, args=(theirs, dict(os.environ)))
        self._process.start()
        theirs.close()

    def __getattr__(self, name):
        def call(*args, **kwargs):
            self._pipe.send((name, args, kwargs))
            assert self._pipe.poll(PATIENCE), f"{name} never returned"
            result, error = self._pipe.recv()
            if error:
                raise Failed(error)
            return result

        return call

    def close(self):
        """Shuts the engine down in order, or else kills it with its workers."""
        self._pipe.close()
        self._process.join(60)
        if self._process.is_alive():
            os.killpg(self._process.pid, signal.SIGKILL)
            self._process.join()


def _serve(pipe, environment):
    os.setpgid(0, 0)
    os.environ.clear()
    os.environ.update(environment)
    try:
        while True:
            name, args, kwargs = pipe.recv()
            try:
                pipe.send((getattr(inside, name)(*args, **kwargs), None))
            except Exception:
                pipe.send((None, traceback.format_exc()))
    except EOFError:
        inside.shut_down()
