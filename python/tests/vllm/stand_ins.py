"""What an engine's process needs before it starts, to run some models without a GPU.

Each function is given to the `engine` fixture as `before`. They replace only arithmetic and the
CPU platform's restrictions: the scheduler, the cache managers and the pages stay vLLM's own.
"""

import importlib
import itertools

ARCHITECTURES = {
    "Llama4ForCausalLM": "model_executor.models.llama4",
    "GptOssForCausalLM": "model_executor.models.gpt_oss",
    "DeepseekV3ForCausalLM": "model_executor.models.deepseek_v2",
    "EagleLlamaForCausalLM": "model_executor.models.llama_eagle",
    "Qwen3_5MTP": "model_executor.models.qwen3_5_mtp",
    "Mamba2ForCausalLM": "model_executor.models.mamba2",
    "NemotronHForCausalLM": "models.nemotron_h",
}


def register_architectures():
    """Given a class, vLLM starts no process to inspect it."""
    from vllm import ModelRegistry

    for name, module in ARCHITECTURES.items():
        ModelRegistry.register_model(name, getattr(importlib.import_module(f"vllm.{module}"), name))


def for_mamba2():
    """The older CPU build's scan gives the state only at the end of each sequence.

    The newest vLLM takes its checkpoints from the states at the ends of the scan's chunks, so this
    scans one chunk at a time.
    """
    import torch
    from vllm import _cpu_ops

    register_architectures()

    def scan(out, states, x, dt, a, b, c, d, z, starts, chunk_states, chunk_starts):
        kernel = torch.ops._C.mamba_chunk_scan_fwd_cpu
        if chunk_states is None:
            kernel(out, states, x, dt, a, b, c, d, z, starts)
            return
        assert z is None
        for chunk, (start, end) in enumerate(itertools.pairwise(chunk_starts.tolist())):
            state = states[int((starts <= start).sum()) - 1].unsqueeze(0)
            at, bounds = slice(start, end), starts.new_tensor([0, end - start])
            kernel(out[at], state, x[at], dt[at], a, b[at], c[at], d, None, bounds)
            chunk_states[chunk] = state[0]

    _cpu_ops.mamba_chunk_scan_fwd_cpu = scan


def for_mla():
    """Keeps prefix caching and chunked prefill on, as they are on a GPU.

    The CPU platform turns both off for MLA, although its attention can read a cached prefix.
    """
    from vllm.platforms.cpu import CpuPlatform

    register_architectures()
    restrict = CpuPlatform.check_and_update_config

    def check_and_update_config(config):
        batched = config.scheduler_config.max_num_batched_tokens
        config.cache_config.enable_prefix_caching = False
        restrict(config)
        config.cache_config.enable_prefix_caching = True
        config.scheduler_config.enable_chunked_prefill = True
        config.scheduler_config.max_num_batched_tokens = batched

    CpuPlatform.check_and_update_config = staticmethod(check_and_update_config)


def for_mla_with_context_parallelism():
    """Supplies the three kernels that decode context parallelism needs and the CPU build lacks.

    The first attends to a rank's share of the tokens, and also gives the log-sum-exp of the
    scores. The second weights a rank's result by those sums. The third gathers a rank's share of a
    cached prefix.
    """
    import torch
    from vllm import _cpu_ops, _custom_ops
    from vllm.distributed import get_dcp_group
    from vllm.v1.attention.backends.mla.cpu_mla import CPUMLAImpl
    from vllm.v1.attention.ops import dcp

    for_mla()
    initialize = CPUMLAImpl.__init__

    def initialize_on_ranks(self, *args, **kwargs):
        initialize(self, *args, **kwargs)
        self.dcp_world_size = get_dcp_group().world_size

    def attend(self, queries, pages, metadata, layer):
        queries = torch.cat(queries, -1) if isinstance(queries, tuple) else queries
        outputs, sums = [], []
        decode = metadata.decode
        for query, table, tokens in zip(queries, decode.block_table, decode.seq_lens, strict=True):
            latents = pages[table.long()].flatten(0, -2)[:tokens].float()
            scores = query.float() @ latents.T * self.scale
            outputs.append(scores.softmax(-1) @ latents[:, : self.kv_lora_rank])
            sums.append(scores.logsumexp(-1))
        return torch.stack(outputs).to(queries.dtype), torch.stack(sums)

    def weight(output, sums, rank, *args, **kwargs):
        total = sums.logsumexp(0)
        return (output * (sums[rank] - total).exp().unsqueeze(-1)).to(output.dtype), total

    def gather(src_cache, dst, block_table, cu_seq_lens, batch_size, seq_starts):
        _cpu_ops.gather_mla_context_cache_cpu(
            src_cache=src_cache,
            dst=dst,
            block_table=block_table,
            starts=seq_starts,
            cu_seq_lens=cu_seq_lens,
        )

    CPUMLAImpl.can_return_lse_for_decode = True
    CPUMLAImpl.__init__ = initialize_on_ranks
    CPUMLAImpl.forward_mqa = attend
    dcp.correct_attn_out = weight
    _custom_ops.cp_gather_cache = gather


def for_kimi_linear():
    """Runs vLLM's portable version of the model, since the default one calls CUDA kernels."""
    import torch
    from vllm import ModelRegistry
    from vllm.models.kimi_k3.nvidia.ops.third_party import kda
    from vllm.models.kimi_k3.xpu.linear import KimiLinearForCausalLM
    from vllm.triton_utils import tl
    from vllm.v1.attention.backends.mla.cpu_mla import CPUMLABackend
    from vllm.v1.worker.workspace import init_workspace_manager

    for_mla()
    ModelRegistry.register_model("KimiLinearForCausalLM", KimiLinearForCausalLM)
    # A block grows to hold a state. As on a GPU, the kernel then sees it as several smaller ones.
    del CPUMLABackend.supports_block_size
    # The checkpoints pass through a workspace, which only the GPU's worker sets up.
    init_workspace_manager(torch.device("cpu"))
    kda.chunk_kda_with_fused_gate = _kimi_delta_prefill
    # The interpreter replaces Triton's functions, but not the aliases that the decode kernel uses.
    kda.fused_recurrent.exp = lambda values: tl.exp(values)
    kda.fused_recurrent.log = lambda values: tl.log(values)


def _kimi_delta_prefill(*, q, k, v, initial_state, cu_seqlens, checkpoint_offsets, **given):
    """Kimi's delta attention, a token at a time. Triton's interpreter cannot run vLLM's kernel."""
    import torch
    from torch.nn.functional import normalize, softplus

    heads, width = q.shape[-2:]
    queries = normalize(q[0].float(), dim=-1) / width**0.5
    keys = normalize(k[0].float(), dim=-1)
    gates = softplus(given["raw_g"][0].float() + given["g_bias"].view(heads, width))
    decays = (-given["A_log"].exp().view(heads, 1) * gates).exp()
    rates = given["raw_beta"][0].float().sigmoid()
    output, states = torch.empty_like(v), initial_state.clone()
    for row, (start, end) in enumerate(itertools.pairwise(cu_seqlens.tolist())):
        state = states[row]
        for at in range(start, end):
            state *= decays[at, :, None]
            error = v[0, at, :, :, None] - state @ keys[at, :, :, None]
            state += rates[at, :, None, None] * error * keys[at, :, None]
            output[0, at] = (state @ queries[at, :, :, None]).squeeze(-1)
            if checkpoint_offsets is not None and at + 1 - start == checkpoint_offsets[row]:
                given["checkpoint_state"][row] = state
    return output, states
