"""Whatever happens to the cache, a request is answered as if there were none."""

import itertools
import socket

import inside
import numpy as np
import pytest
from engines import CHUNK, prompt
from rig import DISK, RAM, until

import kvrack

PROMPT = prompt(1)


@pytest.mark.newest
def test_damaged_files_are_recomputed_and_stored_again(engine, serve, home):
    server = serve(DISK)
    cached = engine(server)
    cold, own = cached.ask(PROMPT), cached.ask(PROMPT)
    cached.forget()
    with kvrack.connect(server.socket) as store:
        store.flush()
        [path] = home.glob("chunks/*.data")
        with path.open("r+b") as data:
            data.write(b"\xff" * min(path.stat().st_size, 8 << 20))
        assert cached.ask(PROMPT).logprobs == cold.logprobs
        assert store.status()["hit_chunks"] >= 3

    # Each attempt finds one more chunk that is damaged.
    def attempt():
        cached.forget()
        answer = cached.ask(PROMPT)
        assert answer.logprobs in (cold.logprobs, own.logprobs)
        return answer

    assert own in [attempt() for _ in range(3)]


@pytest.mark.newest
def test_a_load_that_loses_its_last_chunk_keeps_the_others(engine, serve, home):
    server = serve(DISK)
    cached = engine(server)
    with kvrack.connect(server.socket) as store:

        def data():
            cached.finish_saves()
            store.flush()
            [path] = home.glob("chunks/*.data")
            return path, np.fromfile(path, np.uint8)

        cached.ask(PROMPT[: 2 * CHUNK])
        _, before = data()
        own = cached.ask(PROMPT)
        path, after = data()
        assert own.cached == 2 * CHUNK
        after[np.flatnonzero(after != np.pad(before, (0, len(after) - len(before))))] ^= 1
        with path.open("r+b") as file:
            file.write(after.tobytes())

        cached.forget()
        cached.spoil_kv()
        scheduled = cached.run(ask_and_count_computed, PROMPT)
        assert scheduled == (own.logprobs, len(PROMPT) - 2 * CHUNK)
        assert store.status()["loaded_tokens"] == 2 * CHUNK
        cached.forget()
        assert cached.ask(PROMPT).cached == 3 * CHUNK


def ask_and_count_computed(asked):
    """Gives the logprobs, and how many tokens of the prompt were computed."""
    scheduler, counts = inside.vllm_scheduler(), []
    update = scheduler.update_from_output

    def count(step, output):
        counts.append(step.total_num_scheduled_tokens)
        return update(step, output)

    scheduler.update_from_output = count
    answer = inside.ask(asked)
    del scheduler.update_from_output
    # A step of one token is a step of decoding.
    return answer.logprobs, sum(count for count in counts if count > 1)


def test_a_server_that_is_killed_during_a_load(engine, serve):
    server = serve(RAM)
    cached = engine(server)
    cold = cached.ask(PROMPT)
    cached.forget()
    assert cached.mapped_segments() > 0
    cached.kill_during_next_load(server.process.pid)
    assert cached.ask(PROMPT).logprobs == cold.logprobs
    assert server.process.wait() == -9
    until(lambda: cached.mapped_segments() == 0)
    cached.forget()
    assert cached.ask(PROMPT) == cold

    serve(RAM)
    prompts = map(prompt, itertools.count(2))

    def is_caching():
        cached.ask(fresh := next(prompts))
        cached.forget()
        return cached.ask(fresh).cached == 3 * CHUNK

    until(is_caching)


def embed(asked):
    [output] = inside.llm.embed({"prompt_token_ids": asked}, use_tqdm=False)
    return output.num_cached_tokens, output.outputs.embedding


@pytest.mark.parametrize(("pooling", "hit"), [("MEAN", 0), ("CLS", 0), ("LAST", 3 * CHUNK)])
def test_only_a_pooler_that_vllm_would_give_a_hit_gets_one(engine, serve, pooling, hit):
    options = {"runner": "pooling", "convert": "embed", "max_num_batched_tokens": 2048}
    pooler = {"pooling_type": pooling}
    cached = engine(serve(RAM), pooler_config=pooler, skip_tokenizer_init=False, **options)
    cached.run(embed, PROMPT)
    own = cached.run(embed, PROMPT)
    cached.forget()
    assert cached.run(embed, PROMPT) == own
    assert own[0] == hit


@pytest.mark.newest
@pytest.mark.parametrize("order", [1, -1], ids=["kvrack first", "nixl first"])
def test_beside_nixl_it_hits_and_a_lost_load_fails_no_request(engine, serve, monkeypatch, order):
    with socket.create_server(("127.0.0.1", 0)) as free:
        monkeypatch.setenv("VLLM_NIXL_SIDE_CHANNEL_PORT", str(free.getsockname()[1]))
    nixl = {"kv_connector": "NixlConnector", "kv_role": "kv_both", "kv_buffer_device": "cpu"}
    server = serve(RAM)
    cached = engine(server, beside=lambda own: [own, nixl][::order])
    cold, own = cached.ask(PROMPT), cached.ask(PROMPT)
    cached.forget()
    assert cached.ask(PROMPT) == own
    cached.forget()
    cached.kill_during_next_load(server.process.pid)
    assert cached.ask(PROMPT).logprobs == cold.logprobs
