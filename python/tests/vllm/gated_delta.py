"""Gives the gated delta rule of vLLM 0.32's CPU build the checkpoints that the newest asks for.

`scripts/newest-vllm` copies this beside that vLLM, which calls it in place of the kernel.
"""

import torch


def with_checkpoints(*arguments):
    *inputs, states, wants_state, starts, head_first, normalize, rows, eps, offsets, slots = (
        arguments
    )

    def run(tensors, starts, rows):
        return torch.ops._C.chunk_gated_delta_rule_cpu(
            *tensors, states, wants_state, starts, head_first, normalize, rows, eps
        )

    for row, offset in enumerate([] if offsets is None else offsets.tolist()):
        if offset:
            start, slot = int(starts[row]), slots[row : row + 1].to(rows.dtype)
            states[int(slot)] = states[int(rows[row])]
            leading = [tensor[:, start : start + offset].contiguous() for tensor in inputs]
            run(leading, starts.new_tensor([0, offset]), slot)
    return run(inputs, starts, rows)
