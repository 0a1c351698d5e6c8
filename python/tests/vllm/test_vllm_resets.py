"""Resets and sleeps work as they do without a connector, and store no page that was given up."""

import inside
import pytest
from engines import CHUNK, prompt
from rig import RAM, until

import kvrack

PROMPT = prompt(1)
HIT = 3 * CHUNK


def reset_when(asked, status, is_aborted=False, **options):
    """Resets once the request has this status, and gives the result and the request's answer."""
    engine, scheduler = inside.llm.llm_engine, inside.vllm_scheduler()
    engine.add_request("one", {"prompt_token_ids": asked}, inside.greedy())
    [request] = scheduler.requests.values()
    while request.status.name != status:
        engine.step()
    if is_aborted:
        engine.abort_request(["one"])
    is_reset, outputs = inside.llm.reset_prefix_cache(**options), []
    while engine.has_unfinished_requests() or scheduler.has_requests():
        outputs += engine.step()
    finished = [inside.answer_of(output).logprobs for output in outputs if output.finished]
    pool = scheduler.kv_cache_manager.block_pool
    assert pool.get_num_free_blocks() == len(pool.blocks) - 1
    return is_reset, finished


def zero_pages_in_sleep():
    """The CPU's sleep does nothing, and a GPU's takes the pages away."""
    from vllm.v1.worker.cpu_worker import CPUWorker

    def sleep(worker, level=1):
        for layer in worker.model_runner.kv_caches:
            layer.zero_()

    CPUWorker.sleep = sleep


def sleep_and_wake(is_workers_alone=False):
    if is_workers_alone:
        inside.llm.collective_rpc("sleep")
        inside.llm.collective_rpc("wake_up")
    else:
        inside.llm.sleep(level=1)
        inside.llm.wake_up()


def sleep_during_a_save(asked, server):
    """The server is stopped until the sleep has begun, so the saves cannot end before that."""
    import os
    import signal
    from unittest import mock

    from vllm.distributed.kv_transfer import get_kv_transfer_group

    worker = get_kv_transfer_group()
    settle = worker.unregister_kv_caches

    def resume_and_settle():
        os.kill(server, signal.SIGCONT)
        settle()

    os.kill(server, signal.SIGSTOP)
    try:
        inside.ask(asked, skip_reading_prefix_cache=True)
        with mock.patch.object(worker, "unregister_kv_caches", resume_and_settle):
            inside.llm.sleep(level=1)
    finally:
        os.kill(server, signal.SIGCONT)
    inside.llm.wake_up()


@pytest.mark.newest
def test_a_reset_succeeds_whatever_kvrack_holds(engine, serve):
    server = serve(RAM)
    cached = engine(server)
    cold = cached.ask(PROMPT)
    own = cached.ask(PROMPT)
    right = [[cold.logprobs], [own.logprobs]]
    for status in ("RUNNING", "WAITING_FOR_REMOTE_KVS"):
        cached.forget()
        is_reset, answers = cached.run(reset_when, PROMPT, status, reset_running_requests=True)
        assert is_reset and answers in right, status
        cached.forget()
        assert cached.run(reset_when, PROMPT, status, is_aborted=True) == (True, []), status

    # The first step of this prompt saves two chunks, and the request goes on from those.
    is_reset, [logprobs] = cached.run(reset_when, prompt(2), "RUNNING", reset_running_requests=True)
    assert is_reset and logprobs == cached.ask(prompt(2), salt="never seen").logprobs
    is_reset, [_] = cached.run(reset_when, prompt(3), "RUNNING")
    assert not is_reset
    with kvrack.connect(server.socket) as store:
        until(lambda: store.status()["leases"] == 0)


@pytest.mark.newest
def test_a_sleep_keeps_its_hits_and_stores_no_page_that_it_has_lost(engine, serve):
    server = serve(RAM)
    cached = engine(server, before=zero_pages_in_sleep)
    cached.ask(PROMPT)
    own = cached.ask(PROMPT)
    cached.run(sleep_and_wake)
    assert cached.ask(PROMPT) == own

    cached.ask(prompt(2), store=False)
    own = cached.ask(prompt(2), store=False)
    cached.forget()
    cached.run(sleep_during_a_save, prompt(2), server.process.pid)
    assert cached.ask(prompt(2)) == own

    # Here vLLM does not reset its cache, which goes on to hit the zeros.
    cached.ask(prompt(3), store=False)
    cached.run(sleep_and_wake, is_workers_alone=True)
    assert cached.ask(prompt(3)).cached == HIT
    cached.forget()
    assert cached.ask(prompt(3)).cached == 0
