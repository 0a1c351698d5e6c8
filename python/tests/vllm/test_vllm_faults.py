"""Whatever happens to the cache, a request is answered as if there were none."""

import itertools

from engines import CHUNK, prompt
from rig import DISK, RAM, until

import kvrack

PROMPT = prompt(1)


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
