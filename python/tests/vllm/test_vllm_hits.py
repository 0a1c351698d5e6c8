"""A hit is exact: its logprobs are those of a hit in vLLM's own prefix cache, bit for bit."""

import collections
import shutil
import sys

import inside
import pytest
from engines import CHUNK, IS_NEWEST, prompt
from rig import DISK, RAM

import kvrack

PROMPT = prompt(1)


@pytest.mark.parametrize(
    "ranks",
    [
        pytest.param({}, id="one rank", marks=pytest.mark.newest),
        pytest.param({"tensor_parallel_size": 2}, id="tensor parallel", marks=pytest.mark.newest),
        pytest.param({"pipeline_parallel_size": 2}, id="pipeline parallel"),
    ],
)
def test_a_prompt_is_an_exact_hit_after_vllm_and_the_server_restart(engine, serve, ranks):
    server = serve(RAM, DISK)
    first = engine(server, **ranks)
    assert first.runs_as_on_a_gpu() == IS_NEWEST
    assert first.ask(PROMPT).cached == 0
    own = first.ask(PROMPT)
    assert own.cached == 3 * CHUNK
    first.close()
    server.process.terminate()
    assert server.process.wait() == 0

    assert engine(serve(RAM, DISK), **ranks).ask(PROMPT) == own


@pytest.mark.parametrize(
    ("model", "ranks", "heads"),
    [("llama", 4, 2), pytest.param("one KV head", 2, 1, marks=pytest.mark.newest)],
)
def test_ranks_that_share_a_kv_head_store_it_once_and_hit_exactly(
    engine, serve, model, ranks, heads
):
    server = serve(RAM)
    cached = engine(server, model, tensor_parallel_size=ranks)
    cached.ask(PROMPT)
    own = cached.ask(PROMPT)
    cached.forget()
    with kvrack.connect(server.socket) as store:
        assert store.status()["tiers"][0]["chunks"] == len(PROMPT) // inside.BLOCK * heads
    cached.run(_zero_kv)
    assert cached.ask(PROMPT) == own


def test_ranks_whose_kv_may_differ_though_they_share_a_head_each_store_their_own(engine, serve):
    cached = engine(serve(RAM), "one KV head", tensor_parallel_size=2)
    assert cached.run(_replicas_after_changes) == [2, 2, 1, 1]


def _replicas_after_changes():
    return inside.llm.collective_rpc(_replicas_after_changes_of)[0]


def _replicas_after_changes_of(worker):
    import torch
    from vllm.distributed.kv_transfer import get_kv_transfer_group

    attention, found = worker.get_model().model.layers[1].self_attn, []
    attention.qkv_proj.quant_config = "blocks of 128 rows"
    for rows, parameter in (128, None), (128, "sinks"), (64, None), (128, "tau"):
        attention.qkv_proj.output_partition_sizes[0] = rows
        if parameter:
            attention.register_parameter(parameter, torch.nn.Parameter(torch.zeros(1)))
        found += [pages.replicas for pages in get_kv_transfer_group().greeting().pages]
    return found


def _zero_kv():
    inside.llm.collective_rpc(_zero_kv_of)


def _zero_kv_of(worker):
    for layer in worker.model_runner.kv_caches:
        layer.zero_()


@pytest.mark.newest
def test_vllm_polls_for_results_and_is_never_kept_waiting(engine, serve):
    cached = engine(serve(RAM))
    cached.run(_watch_waits)
    cached.ask(PROMPT)
    cached.forget()
    assert cached.ask(PROMPT).cached == 3 * CHUNK
    is_polled, waits = cached.run(_waits)
    assert is_polled == IS_NEWEST
    assert waits == {"get_transfer_results": {0}, "start_load_kv": {2}}


_seen_waits = collections.defaultdict(set)


def _watch_waits():
    from kvrack.vllm._worker import WorkerHooks

    collect = WorkerHooks._collect

    def watched(hooks, milliseconds):
        _seen_waits[sys._getframe(1).f_code.co_name].add(milliseconds)
        collect(hooks, milliseconds)

    WorkerHooks._collect = watched


def _waits():
    runner = inside.llm.llm_engine.model_executor.driver_worker.model_runner
    return getattr(getattr(runner, "kv_connector", None), "_polls", False), _seen_waits


def test_the_connector_changes_no_answer_and_wrong_kv_would(engine, serve):
    plain, cached = engine(None), engine(serve(RAM))
    assert cached.ask(PROMPT) == plain.ask(PROMPT)
    cached.forget()
    own = plain.ask(PROMPT)
    assert cached.ask(PROMPT) == own

    cached.forget(reset_connector=True)
    cached.ask(PROMPT, store=False)
    cached.spoil_kv()
    cached.ask(PROMPT)
    cached.forget()
    control = cached.ask(PROMPT)
    assert control.cached == own.cached
    assert control.logprobs != own.logprobs


def test_hits_that_start_or_end_within_a_chunk_and_hits_on_generated_tokens(engine, serve):
    cached = engine({"socket": str(serve(RAM).socket), "chunk_tokens": CHUNK})
    whole = PROMPT[: 2 * CHUNK]
    # On some CPUs KV differs in its last bits with the step that computes it. So the half chunk
    # that vLLM computes again below has the same step both times.
    two_and_a_half = PROMPT[: 5 * CHUNK // 2 + 1]
    for part in (PROMPT[: 2 * CHUNK + 1], two_and_a_half, PROMPT):
        cached.ask(part, tokens=1)
    own, own_whole = cached.ask(PROMPT), cached.ask(whole)
    assert own_whole.cached == 3 * CHUNK // 2
    cached.forget()
    assert cached.ask(whole) == own_whole
    cached.forget()
    assert cached.ask(two_and_a_half, tokens=1).cached == 2 * CHUNK
    assert cached.ask(PROMPT) == own

    question = prompt(2, CHUNK - 6)
    reply = [max(step, key=step.get) for step in cached.ask(question, tokens=12).logprobs]
    own = cached.ask(question + reply)
    cached.forget()
    assert cached.ask(question + reply) == own
    assert own.cached == CHUNK


def test_engines_share_a_server_if_their_weights_are_the_same(engine, serve, models, home):
    server = serve(RAM)
    first = engine(server)
    second = engine(server, model=shutil.copytree(models / "llama", home / "copy"))
    first.ask(PROMPT, salt="a")
    own = first.ask(PROMPT, salt="a")
    first.finish_saves()
    assert second.ask(PROMPT, salt="a") == own
    assert second.ask(PROMPT, salt="b").cached == 0
    assert second.ask(PROMPT).cached == 0
    assert engine(server, model="retrained").ask(PROMPT, salt="a").cached == 0

    first.forget(reset_connector=True)
    second.forget()
    assert first.ask(PROMPT, salt="a").cached == 0
    assert second.ask(PROMPT, salt="a") == own

    with kvrack.connect(server.socket) as store:
        second.forget()
        store.clear(salt="a")
        assert [second.ask(PROMPT, salt=salt).cached for salt in "ab"] == [0, 3 * CHUNK]
        second.forget()
        store.clear(model="tiny")
        assert second.ask(PROMPT, salt="b").cached == 0


@pytest.mark.newest
def test_under_preemption_the_loaded_pages_are_the_stored_ones(engine, serve):
    cached = engine(serve(RAM), blocks=17, enable_prefix_caching=False)
    shared = prompt(0, CHUNK)
    prompts = [shared + prompt(seed, 250) for seed in range(1, 9)]
    answers, counts = cached.ask_and_compare_pages(prompts, tokens=24)
    assert [answer.cached for answer in answers] == [3 * inside.BLOCK] * 8
    assert counts["preempted"] and counts["resumed"] and counts["right"] > 16
    assert counts["wrong"] == 0
    cached.forget()
