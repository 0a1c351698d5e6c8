"""Makes vLLM choose its models, attention backends and pages as on an H100, with no GPU."""

import os
import sys
from importlib.machinery import ModuleSpec
from unittest import mock

# Packages of GPU kernels that vLLM imports as it builds the models. No kernel is ever called.
KERNELS = (
    "cuda.bindings",
    "cutlass",
    "quack",
    "vllm._C_stable_libtorch",
    "vllm._flashmla_C",
    "vllm._flashmla_extension_C",
    "vllm.third_party.deep_gemm",
    "vllm.vllm_flash_attn._vllm_fa2_C",
    "vllm.vllm_flash_attn._vllm_fa3_C",
)


class MockKernels:
    """Imports a mock for each of those packages, and for any module in them."""

    def find_spec(self, name, path, target=None):
        if any(name == it or name.startswith(f"{it}.") for it in KERNELS):
            return ModuleSpec(name, self, is_package=True)
        return None

    def create_module(self, spec):
        return mock.MagicMock()

    def exec_module(self, module):
        pass


def pose():
    """It cannot be undone. Call it before any module of a simulated model is imported."""
    sys.meta_path.insert(0, MockKernels())
    # With these, context-parallel ranks would map each other's GPU memory.
    for exchange in ("A2A", "Q_GATHER", "KV_GATHER"):
        os.environ[f"VLLM_USE_DIRECT_DCP_{exchange}"] = "0"

    import torch
    import vllm.v1.worker.cpu.shm  # noqa: F401 (It replaces torch's streams and events.)
    from vllm.platforms import current_platform
    from vllm.platforms.cuda import CudaPlatformBase
    from vllm.platforms.interface import DeviceCapability, Platform

    class H100(CudaPlatformBase):
        # The tensors are in host memory, and the ranks meet over gloo.
        device_name = device_type = "cpu"
        dispatch_key = "CPU"
        dist_backend = "gloo"
        get_device_communicator_cls = Platform.get_device_communicator_cls
        get_device_capability = _constant(DeviceCapability(9, 0))
        get_device_name = _constant("NVIDIA H100 80GB HBM3")
        get_device_total_memory = _constant(80 << 30)
        num_compute_units = _constant(132)
        device_count = _constant(8)
        is_pin_memory_available = _constant(False)
        set_device = _constant(None)

    # Each of vLLM's modules has its own reference to this object.
    current_platform.__class__ = H100
    torch.accelerator.current_device_index = lambda: 0
    # DeepSeek V4.1 would compile these kernels as it is built.
    mock.patch("vllm.models.deepseek_v41.nvidia.specialized_decode.ampere.mhc.prepare").start()


def _constant(value):
    return staticmethod(lambda *args, **kwargs: value)
