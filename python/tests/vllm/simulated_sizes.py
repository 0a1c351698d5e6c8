"""The sizes of a model's KV cache, as vLLM lays it out on one H100.

`kvrack plan --model` is tested against the sizes in `RECORDED`. To add a model there, add a line
with its `config`, and run this file with the newest vLLM. It rewrites each line's `sizes`.
"""

import json
import math
import os
import tempfile
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import simulated_gpu
from engines import ENVIRONMENT, Process

RECORDED = Path(__file__).parents[3] / "kvrack/tests/command/model_sizes.jsonl"
CHUNK_TOKENS = 512
OPTIONS = {
    "skip_tokenizer_init": True,
    "language_model_only": True,
    "enforce_eager": True,
    "enable_prefix_caching": True,
    "enable_extensible_kv_cache": False,
    "max_model_len": 512,
    "max_num_batched_tokens": 8192,
    "max_num_seqs": 8,
}


def recorded():
    return [json.loads(line) for line in RECORDED.read_text().splitlines()]


def measure(cases):
    """The sizes of each case. It must have a process of its own, which it makes pose as a GPU's."""
    simulated_gpu.pose()
    # The kernels that a prefill uses have no say in the pages.
    for module in (
        "model_executor.layers.attention.mla_attention",
        "v1.attention.backends.mla.prefill",
    ):
        mock.patch(f"vllm.{module}.get_mla_prefill_backend").start()
    mock.patch("vllm.utils.flashinfer.has_flashinfer_sm90_nope_mla", return_value=True).start()
    _register_nemotron_nas()
    return [_sizes(_groups(it["config"], it.get("kv_dtype", "auto"))) for it in cases]


def _register_nemotron_nas():
    """Its checkpoints bring a config class of their own, which this one stands in for."""
    from transformers import AutoConfig, PreTrainedConfig

    class Block(dict):
        def __getattr__(self, name):
            if name not in self:
                raise AttributeError(name)
            return SimpleNamespace(**self[name])

    class Config(PreTrainedConfig):
        model_type = "nemotron-nas"

        def __init__(self, block_configs=(), **fields):
            self.block_configs = list(map(Block, block_configs))
            super().__init__(**fields)

    AutoConfig.register(Config.model_type, Config)


def _groups(config, kv_dtype):
    import torch
    from simulated_worker import Runner
    from vllm import EngineArgs, ModelRegistry
    from vllm.config import set_current_vllm_config
    from vllm.distributed import destroy_distributed_environment, destroy_model_parallel
    from vllm.platforms import current_platform
    from vllm.v1.engine.core import get_global_kv_cache_groups, resolve_kv_cache_layout
    from vllm.v1.worker.gpu_worker import init_worker_distributed_environment
    from vllm.v1.worker.worker_base import WorkerBase
    from vllm.v1.worker.workspace import init_workspace_manager

    # Given a class, vLLM starts no process to inspect it.
    [name] = config["architectures"]
    ModelRegistry.register_model(name, ModelRegistry.models[name].load_model_cls())
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(config))
        engine = EngineArgs(folder, kv_cache_dtype=kv_dtype, **OPTIONS).create_engine_config()
        with set_current_vllm_config(engine):
            init_worker_distributed_environment(engine, 0, f"file://{folder}/store", 0, "gloo")
            init_workspace_manager(torch.device("meta"))
            runner = Runner(engine)
            runner.load_model()
            current_platform.update_block_size_for_backend(engine)
            layers = runner.get_kv_cache_layer_configs()
            layouts = WorkerBase.get_supported_kv_cache_layouts(SimpleNamespace(vllm_config=engine))
            resolve_kv_cache_layout(engine, [layouts], list(layers.values()))
            groups = get_global_kv_cache_groups(engine, [layers])
        destroy_model_parallel()
        destroy_distributed_environment()
    return groups


def _sizes(groups):
    """A page's padding is left out, since kvrack does not store it."""
    sizes = dict.fromkeys(["chunk_bytes", "full_attention_bytes", "window_bytes", "state_bytes"], 0)
    for group in groups:
        manager = group.manager_cls.__name__
        for name, spec in group.kv_cache_specs.items():
            page = spec.num_heads * spec.num_states * spec.state_content_size_bytes
            chunk = page * CHUNK_TOKENS // spec.block_size
            if manager == "MambaManager":
                sizes["state_bytes"] += page
            elif manager == "SlidingWindowManager":
                is_state = "compressor" in name
                blocks = math.ceil(
                    (group.manager_config.params.sliding_window - 1) / spec.block_size
                )
                kept = page * blocks if group.prefix_cacheable else 0
                sizes["state_bytes" if is_state else "window_bytes"] += kept
                sizes["chunk_bytes"] += 0 if is_state else chunk
            elif group.prefix_cacheable:
                sizes["full_attention_bytes"] += chunk
                sizes["chunk_bytes"] += chunk
    return sizes


if __name__ == "__main__":
    import simulated_sizes

    os.environ.update(ENVIRONMENT)
    cases, process = recorded(), Process()
    found = process.run(simulated_sizes.measure, cases)
    process.close()
    lines = (json.dumps(case | {"sizes": sizes}) for case, sizes in zip(cases, found, strict=True))
    RECORDED.write_text("\n".join(lines) + "\n")
