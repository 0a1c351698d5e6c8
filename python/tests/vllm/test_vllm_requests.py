"""What a request brings besides its tokens."""

import numpy as np
from engines import CHUNK, prompt
from rig import RAM, until

import kvrack

PROMPT = prompt(1)


def test_opt_outs_aborts_and_embeddings_leave_the_right_chunks_and_no_lease(engine, serve):
    server = serve(RAM)
    cached = engine(server, enable_prompt_embeds=True)
    with kvrack.connect(server.socket) as store:
        cached.ask(PROMPT, store=False)
        for skip in (True, "true", 1):
            cached.ask(prompt(3), params={"lmcache.skip_save": skip})
            cached.forget()
        assert store.status()["stored_chunks"] == 0

        cached.ask(PROMPT, params={"lmcache.skip_save": False, "kvrack_pin_seconds": 600})
        own = cached.ask(PROMPT)
        cached.forget()
        assert cached.ask(PROMPT, prompt_logprobs=1).cached == 0
        cached.forget()
        assert cached.ask(PROMPT, store=False) == own

        cached.forget()
        cached.abort_when(PROMPT, "WAITING_FOR_REMOTE_KVS")
        cached.abort_when(prompt(2), "RUNNING")
        cached.forget()
        assert cached.ask(PROMPT) == own
        assert cached.ask(prompt(2)).cached == 2 * CHUNK

        embeddings = np.random.default_rng(1).normal(size=(800, 128))
        cached.ask(embeddings)
        own = cached.ask(embeddings)
        cached.forget()
        assert cached.ask(embeddings) == own
        cached.forget()
        embeddings[CHUNK + 1, 0] += 1
        assert cached.ask(embeddings).cached == CHUNK
        until(lambda: store.status()["leases"] == 0)
        # The operator has not allowed hints.
        assert store.status()["pins"] == []


def test_a_save_delays_no_preemption_and_one_by_priority_ends_storing(engine, serve):
    cached = engine(serve(RAM), scheduling_policy="priority")
    steps = cached.ask_and_watch_steps(PROMPT)
    assert (True, False) in steps and (True, True) not in steps
    cached.ask_and_watch_steps(prompt(2), is_preempted=True)
    cached.forget()
    assert [cached.ask(asked).cached for asked in (PROMPT, prompt(2))] == [3 * CHUNK, 0]
    # Until vLLM's cache is reset, a request could take up the blocks of the preempted one.
    cached.ask_and_watch_steps(prompt(3), is_preempted=True)
    cached.ask(prompt(3))
    cached.forget()
    assert [cached.ask(prompt(seed)).cached for seed in (2, 3)] == [3 * CHUNK, 0]


def test_drafts_that_were_rejected_are_never_stored(engine, serve):
    drafts = {"method": "ngram", "num_speculative_tokens": 4, "prompt_lookup_min": 1}
    cached = engine(serve(RAM), speculative_config=drafts | {"prompt_lookup_max": 1})
    # Every token occurs in it, so each step has a draft, and hardly any is right.
    question = list(range(1024)) + prompt(1, CHUNK - 6)
    reply = [max(step, key=step.get) for step in cached.ask(question, tokens=12).logprobs]
    own = cached.ask(question + reply)
    assert own.cached == 5 * CHUNK
    cached.forget()
    assert cached.ask(question + reply) == own
