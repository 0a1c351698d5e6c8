"""Names the kind of processor that computes a model. Kernels differ by it, and so does the KV."""

import platform

import torch


def processor(device_type: str, index: int | None = None) -> str:
    """Without an `index`, a GPU is the current one."""
    if device_type == "cuda":
        return "sm_{}{}".format(*torch.cuda.get_device_capability(index))
    instructions = [platform.machine(), torch.backends.cpu.get_cpu_capability()]
    if torch.cpu._is_amx_tile_supported():
        instructions.append("AMX")
    return " ".join(instructions)
