"""An engine that serves while its server is reloaded and then replaced."""

import itertools
import json
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor

from engines import CHUNK, prompt
from rig import COMMAND, DISK, RAM, until

import kvrack


def test_a_reload_and_a_take_over_fail_no_request_and_lose_no_chunk(engine, serve, home):
    server, config = serve(RAM), home / "server.json"
    cached, store = engine(server), kvrack.connect(server.socket)
    answers, is_done = [], threading.Event()

    def traffic():
        """Each round saves a new prompt, and loads an earlier one that vLLM has forgotten."""
        for seed in itertools.takewhile(lambda _: not is_done.is_set(), itertools.count()):
            assert cached.ask(prompt(seed, 300)).cached == 0
            answers.append(cached.ask(prompt(seed, 300)))
            assert answers[seed].cached == CHUNK
            cached.finish_saves()
            cached.forget()
            assert cached.ask(prompt(seed // 2, 300)) == answers[seed // 2]

    def after_more_rounds():
        rounds = len(answers)
        until(lambda: running.done() or len(answers) >= rounds + 2)

    with ThreadPoolExecutor() as threads, store:
        running, new = threads.submit(traffic), None
        try:
            after_more_rounds()
            config.write_text(json.dumps(json.loads(config.read_text()) | {"tiers": [RAM, DISK]}))
            subprocess.run([*COMMAND, "reload", "--config", config], check=True)
            after_more_rounds()
            new = subprocess.Popen([*COMMAND, "serve", "--config", config, "--take-over"])
            assert server.process.wait() == 0
            after_more_rounds()
            is_done.set()
            running.result()

            for seed, answer in enumerate(answers):
                cached.forget()
                assert cached.ask(prompt(seed, 300)) == answer
            store.flush()
            status = store.status()
            ram, disk = status["tiers"]
            assert ram["chunks"] == disk["chunks"] == status["stored_chunks"] > 0
            assert (disk["hit_chunks"], status["dropped_chunks"]) == (0, 0)
            assert not cached.logged()
        finally:
            is_done.set()
            if new:
                new.kill()
                new.wait()
