"""What runs in an engine's process. Only there do these functions import vLLM."""

import collections
import copy
import dataclasses
import logging
import multiprocessing
import os
import signal
from pathlib import Path
from typing import NamedTuple
from unittest import mock

BLOCK = 128

llm = None
records = []


class Answer(NamedTuple):
    cached: int
    logprobs: list


def make_models(folder):
    import models

    models.make(folder)


def start(model, transfer, blocks=64, **options):
    global llm
    from vllm import LLM

    llm = LLM(**arguments(model, transfer, blocks, **options))
    llm.collective_rpc(_allocate_stage_inputs)


def arguments(model, transfer, blocks=64, **options):
    """Prepares this process for an engine, and gives that engine's arguments."""
    from vllm import ModelRegistry
    from vllm.model_executor.models.gemma3 import Gemma3ForCausalLM
    from vllm.model_executor.models.llama import LlamaForCausalLM
    from vllm.model_executor.models.llava import LlavaForConditionalGeneration
    from vllm.model_executor.models.qwen3_5 import Qwen3_5ForCausalLM
    from vllm.model_executor.models.qwen3_moe import Qwen3MoeForCausalLM
    from vllm.v1.executor import multiproc_executor

    # On the CPU vLLM insists on spawning its workers, and each would import it again.
    multiproc_executor.get_mp_context = lambda: multiprocessing.get_context("fork")
    # Given a class, vLLM starts no process to inspect it.
    classes = LlamaForCausalLM, Gemma3ForCausalLM, Qwen3_5ForCausalLM, LlavaForConditionalGeneration
    for architecture in (*classes, Qwen3MoeForCausalLM):
        ModelRegistry.register_model(architecture.__name__, architecture)
    # vLLM sets up its loggers anew as it starts, which drops their handlers but not their filters.
    logging.getLogger("vllm.kvrack").addFilter(_note_record)
    defaults = {
        "served_model_name": "tiny",
        "skip_tokenizer_init": True,
        "enforce_eager": True,
        "max_model_len": 2048,
        "max_num_batched_tokens": 512,
        "block_size": BLOCK,
        "kv_cache_memory_bytes": 64 << 20,
        "num_gpu_blocks_override": blocks,
    }
    return {"model": str(model), "kv_transfer_config": transfer} | defaults | options


def _note_record(record):
    records.append((record.levelno, record.getMessage()))
    return True


def run(function, *args, **kwargs):
    return function(*args, **kwargs)


def _allocate_stage_inputs(worker):
    """vLLM does this in its warm-up, which it skips on the CPU in eager mode."""
    runner = worker.model_runner
    if worker.vllm_config.parallel_config.pipeline_parallel_size == 1:
        return
    make = runner.get_model().make_empty_intermediate_tensors
    runner.intermediate_tensors = make(runner.max_num_tokens, runner.dtype, runner.device)


def shut_down():
    if llm is not None:
        llm.llm_engine.engine_core.shutdown()


def logged(level=logging.WARNING):
    return [message for its_level, message in records if its_level >= level]


def runs_as_on_a_gpu():
    """Whether the engine has the V2 model runner and asynchronous scheduling."""
    runners = llm.collective_rpc(_runner_modules)
    is_v2 = all("vllm.v1.worker.gpu.model_runner" in modules for modules in runners)
    return is_v2 and type(vllm_scheduler()).__name__ == "AsyncScheduler"


def _runner_modules(worker):
    return [kind.__module__ for kind in type(worker.model_runner).__mro__]


def vllm_scheduler():
    return vllm_core().scheduler


def vllm_core():
    return llm.llm_engine.engine_core.engine_core


def kv_layers():
    return llm.llm_engine.model_executor.driver_worker.model_runner.kv_caches


def greedy(tokens=4, store=True, params=None, **options):
    from vllm import SamplingParams

    params = params if store else {"kvrack_store": False}
    extra = params and {"kv_transfer_params": params}
    options |= {"max_tokens": tokens, "logprobs": 5, "extra_args": extra}
    return SamplingParams(temperature=0, ignore_eos=True, detokenize=False, **options)


def answer_of(output):
    assert output.outputs[0].finish_reason == "length"
    steps = output.outputs[0].logprobs
    logprobs = [{token: entry.logprob for token, entry in step.items()} for step in steps]
    return Answer(output.num_cached_tokens, logprobs)


def ask(prompt, salt=None, adapter=None, is_inplace=False, **sampling):
    """`prompt` is tokens, or an array of embeddings. `adapter` is a number and a folder."""
    import torch
    from vllm.lora.request import LoRARequest

    if isinstance(prompt, list):
        request = {"prompt_token_ids": prompt}
    else:
        request = {"prompt_embeds": torch.from_numpy(prompt).to(torch.bfloat16)}
    request |= {"cache_salt": salt} if salt else {}
    number, path = adapter or (0, "")
    lora = adapter and LoRARequest(f"adapter {number}", number, str(path), load_inplace=is_inplace)
    [output] = llm.generate(request, greedy(**sampling), lora_request=lora, use_tqdm=False)
    step_until_idle()
    return answer_of(output)


def ask_together(prompts, **sampling):
    requests = [{"prompt_token_ids": prompt} for prompt in prompts]
    outputs = llm.generate(requests, greedy(**sampling), use_tqdm=False)
    step_until_idle()
    return list(map(answer_of, outputs))


def step_until_idle():
    """An engine core in a process of its own does this. It carries the last saves to the ranks."""
    while vllm_scheduler().has_requests() or vllm_core().batch_queue:
        llm.llm_engine.step()


def finish_saves():
    """Waits for the saves under way, as the workers do before they sleep."""
    vllm_core().model_executor.collective_rpc("kvrack_call", args=("settle",))


def forget(reset_connector=False):
    """Empties vLLM's own cache. The saves under way end first."""
    assert llm.reset_prefix_cache(reset_connector=reset_connector)


def spoil_kv():
    for layer in kv_layers():
        layer.neg_()


def _tensors(group):
    """Those of a group's layers, each indexed by block."""
    scheduler = vllm_scheduler()
    layers = scheduler.vllm_config.compilation_config.static_forward_context
    for name in scheduler.kv_cache_config.kv_cache_groups[group].layer_names:
        cache = layers[name].kv_cache
        for tensor in cache if isinstance(cache, tuple | list) else [cache]:
            yield tensor.unflatten(0, (scheduler.kv_cache_config.num_blocks, -1))


def _pages(request):
    """The bytes of each full block, by its group and the tokens up to its end."""
    import torch

    scheduler, computed = vllm_scheduler(), request.num_computed_tokens
    for group, table in enumerate(scheduler.kv_cache_manager.get_block_ids(request.request_id)):
        described = scheduler.connector._groups[group]
        ends = range(described.block_tokens, computed + 1, described.block_tokens)
        for end, block in zip(ends, table, strict=False):
            # Only a recurrent group's last block is known to hold the state at its position.
            if block and (end == computed or described.kind != "recurrent"):
                parts = [tensor[block].flatten().view(torch.uint8) for tensor in _tensors(group)]
                yield (group, *request.all_token_ids[:end]), torch.cat(parts).numpy().tobytes()


def ask_and_compare_pages(prompts, **sampling):
    """Holds each page that is loaded against those that were computed for the same tokens."""
    scheduler, computed, counts = (
        vllm_scheduler(),
        collections.defaultdict(set),
        collections.Counter(),
    )
    update = scheduler.update_from_output

    def watch(step, output):
        counts["preempted"] += len(step.preempted_req_ids)
        for request in scheduler.running:
            for tokens, page in _pages(request):
                computed[tokens].add(page)
        transfers = output.kv_connector_output
        for request_id in (transfers and transfers.finished_recving) or ():
            request = scheduler.requests[request_id]
            counts["resumed"] += bool(request.num_preemptions)
            for tokens, page in _pages(request):
                counts["right" if page in computed[tokens] else "wrong"] += 1
        return update(step, output)

    scheduler.update_from_output = watch
    for _ in range(2):
        answers = ask_together(prompts, **sampling)
        finish_saves()
    return answers, counts


def count_groups():
    return len(vllm_scheduler().kv_cache_config.kv_cache_groups)


def ask_with_a_group_zeroed(prompt, group):
    """Zeroes what the load has written for one layer group, before the request goes on."""
    scheduler = vllm_scheduler()
    update = scheduler.update_from_output

    def zero(step, output):
        transfers = output.kv_connector_output
        for request_id in (transfers and transfers.finished_recving) or ():
            blocks = scheduler.kv_cache_manager.get_block_ids(request_id)[group]
            for tensor in _tensors(group):
                tensor[blocks] = 0
        return update(step, output)

    scheduler.update_from_output = zero
    answer = ask(prompt)
    del scheduler.update_from_output
    return answer


def kill_during_next_load(server):
    """The server stops before the load begins, so the load cannot end before the server does."""
    from vllm.distributed.kv_transfer import get_kv_transfer_group

    connector = get_kv_transfer_group()

    def bind_connector_metadata(step):
        del connector.bind_connector_metadata
        assert vllm_scheduler().kv_holding_waiting, "the step has no load"
        os.kill(server, signal.SIGSTOP)
        connector.bind_connector_metadata(step)
        os.kill(server, signal.SIGKILL)

    match = vllm_scheduler().connector.update_state_after_alloc

    def update_state_after_alloc(request, blocks, tokens):
        if tokens:
            del vllm_scheduler().connector.update_state_after_alloc
            connector.bind_connector_metadata = bind_connector_metadata
        match(request, blocks, tokens)

    vllm_scheduler().connector.update_state_after_alloc = update_state_after_alloc


def abort_when(prompt, status):
    """Aborts a request once it has this status, and steps until the engine has let go of it."""
    engine, scheduler = llm.llm_engine, vllm_scheduler()
    engine.add_request("aborted", {"prompt_token_ids": prompt}, greedy())
    [request] = scheduler.requests.values()
    while request.status.name != status:
        assert not request.is_finished()
        engine.step()
    engine.abort_request(["aborted"])
    while scheduler.has_requests():
        engine.step()


def ask_and_watch_steps(prompt, is_preempted=False):
    """For each step: whether a save holds blocks, and whether vLLM would wait for them."""
    connector, seen = vllm_scheduler().connector, set()
    build = connector.build_connector_meta

    def build_connector_meta(step):
        preempted = set(step.num_scheduled_tokens if is_preempted else ())
        meta = build(dataclasses.replace(step, preempted_req_ids=preempted))
        seen.add((connector.has_pending_push_work(), connector.has_pending_block_frees()))
        return meta

    connector.build_connector_meta = build_connector_meta
    ask(prompt)
    del connector.build_connector_meta
    return seen


def mapped_segments():
    maps = Path("/proc/self/maps").read_text().splitlines()
    return sum("memfd:kvrack" in line for line in maps)


def connect_as_if(part, name, value):
    """Makes another connector for this engine, with one of its settings changed."""
    connector = vllm_scheduler().connector
    config = connector._vllm_config
    before = getattr(getattr(config, part), name)
    setattr(getattr(config, part), name, value)
    try:
        type(connector)(config, connector.role, connector._kv_cache_config).shutdown()
    finally:
        setattr(getattr(config, part), name, before)


def connect_on_a_gpu(is_rocm):
    """Makes another connector as if on a GPU, and gives the attention that its rank would name."""
    from vllm.distributed.kv_transfer import get_kv_transfer_group

    worker = get_kv_transfer_group()
    with (
        mock.patch("kvrack.vllm._refusals.current_platform", is_rocm=lambda: is_rocm),
        mock.patch("torch.cuda.get_device_capability", return_value=(9, 0)),
        mock.patch.object(worker._vllm_config.device_config, "device_type", "cuda"),
    ):
        connect_as_if("device_config", "device_type", "cuda")
        return worker.greeting().fields["attention"]


def native_copy_settings():
    """The threads and the kernel's settings that the worker hands to the native module."""
    from vllm.distributed.kv_transfer import get_kv_transfer_group

    context = vllm_scheduler().vllm_config.compilation_config.static_forward_context
    layers = dict(zip(context, kv_layers(), strict=True))
    with (
        mock.patch("kvrack._native.Worker", return_value=mock.Mock(chunk_bytes=1)) as native,
        mock.patch("kvrack.vllm._worker.Rank.current", return_value=mock.Mock(connector=None)),
    ):
        copy.copy(get_kv_transfer_group()).register_kv_caches(layers)
    return native.call_args.args[-1], native.call_args.kwargs


def connect_without_privilege():
    """Permissions do not bind root."""
    user = os.geteuid()
    os.seteuid(user or 65534)
    try:
        connect_as_if("model_config", "seed", 0)
    finally:
        os.seteuid(user)


def connect_with_a_group_of(kind, **changes):
    """Makes another connector for this engine, as if its layer group were another."""
    from vllm.v1 import kv_cache_interface

    connector = vllm_scheduler().connector
    config = connector._kv_cache_config
    [group] = config.kv_cache_groups
    spec = kv_cache_interface.replace_as(
        group.kv_cache_spec,
        getattr(kv_cache_interface, kind),
        drop=("sliding_window", "attention_chunk_size", "non_causal"),
    )
    groups = [dataclasses.replace(group, kv_cache_spec=spec, **changes)]
    config = dataclasses.replace(config, kv_cache_groups=groups)
    type(connector)(connector._vllm_config, connector.role, config).shutdown()
