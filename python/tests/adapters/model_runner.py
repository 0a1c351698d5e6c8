"""SGLang's real model runner, with kvrack's plugin and a backend. It needs a process of its own."""

import json
import socket
from unittest import mock

import hicache
import torch
from safetensors.torch import load_file
from sglang.srt import plugins, runtime_context
from sglang.srt.distributed import bootstrap
from sglang.srt.model_executor.model_runner import ModelRunner
from sglang.srt.server_args import ServerArgs


class Unpinned(torch.overrides.TorchFunctionMode):
    """SGLang's LoRA layers ask for pinned memory, which needs a GPU."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs = {name: value for name, value in (kwargs or {}).items() if name != "pin_memory"}
        return args[0] if function is torch.Tensor.pin_memory else function(*args, **kwargs)


class Rank:
    def __init__(self, model, server, **options):
        # The CPU has no kernels for a forward pass here. The plugin wraps this stand-in instead.
        ModelRunner.forward = lambda runner: None
        plugins.load_plugins()
        arguments = ServerArgs(
            model_path=model,
            device="cpu",
            host="127.0.0.1",
            attention_backend="torch_native",
            max_total_tokens=1024,
            hicache_storage_backend="dynamic",
            hicache_storage_backend_extra_config=json.dumps(hicache.FLAG),
            **options,
        )
        arguments.resolve_once()
        arguments.check_server_args()
        ranks = runtime_context.SpawnRanks(world_rank=0)
        runtime_context.publish(arguments, role="scheduler", ranks=ranks)
        with socket.create_server(("127.0.0.1", 0)) as free:
            port = free.getsockname()[1]
        config = runtime_context.process_model_config()
        with mock.patch.object(bootstrap, "_bind_threads_if_cpu"):
            bootstrap.init_parallel_runtime(server_args=arguments, device="cpu", dist_port=port)
        bootstrap.init_layer_runtime(model_config=config)
        with Unpinned():
            self.runner = ModelRunner(config, 0.1, 0, port, arguments)
        self.updater = self.runner.weight_updater
        self._pool = hicache.mha_pool()
        self._controller = hicache.controller({"socket": server}, self._pool)
        self._backend = self._controller.storage_backend

    def has(self, key):
        return self._backend.exists(key)

    def store(self, key):
        """As after a forward pass, SGLang's own cache then holds the page."""
        self.runner.forward()
        return self._backend.batch_set_v1([key], hicache.indices(self._pool, 0)) == [True]

    def flush(self):
        self._controller.reset()

    def send(self, tensors, load_format=None):
        """`tensors` may be the folder of a checkpoint."""
        if isinstance(tensors, str):
            tensors = load_file(f"{tensors}/model.safetensors")
        self.updater.begin_weight_update()
        with mock.patch.object(torch.cpu, "current_device", return_value="cpu"):
            for named in tensors.items():
                assert self.updater.update_weights_from_tensor([named], load_format)[0]
        assert self.updater.end_weight_update(run_post_load=False) is None
        self.flush()

    def close(self):
        self._controller.detach_storage_backend()
