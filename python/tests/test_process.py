"""Forks, exits, signals, the GIL and logging. Each runs in an interpreter of its own."""

from rig import DISK, RAM, TOKENS, cached, hung, run_script

import kvrack


def test_a_forked_child_is_refused_what_it_inherited_and_leaves_it_unharmed(target):
    script = """
        store = start()
        cache = store.cache("m", chunk_tokens=4)
        cache.put(TOKENS, CHUNKS)
        hit = cache.lookup(TOKENS)
        for last_words in (lambda: None, store.close, hit.close):
            if os.fork() == 0:
                for call in (store.flush, lambda: cache.lookup(TOKENS), lambda: hit.read_into([])):
                    try:
                        call()
                    except kvrack.ClosedError as error:
                        print(error)
                last_words()
                sys.exit()
            assert os.wait()[1] == 0
        buffers = [bytearray(100) for _ in CHUNKS]
        assert hit.read_into(buffers) == 3 and buffers == CHUNKS
        assert store.status()["leases"] == 1
        store.flush()
    """
    result = run_script(script, target(RAM, DISK))
    assert (result.stdout.count("after a fork"), result.stderr.count("Traceback")) == (9, 0)


def test_children_and_grandchildren_of_a_busy_parent_start_anew(target):
    script = """
        import itertools, threading

        def round_trip(store, number):
            cache, buffer = store.cache("m", chunk_tokens=1), bytearray(100)
            cache.put([number], CHUNKS[:1])
            assert cache.lookup([number]).read_into([buffer]) == 1 and buffer == CHUNKS[0]

        def descend(generations):
            if os.fork() == 0:
                own = start()
                round_trip(own, os.getpid())
                if generations:
                    descend(generations - 1)
                os._exit(0)
            assert os.wait()[1] == 0

        def keep_busy():
            for number in itertools.takewhile(lambda _: not done.is_set(), itertools.count()):
                round_trip(store, number % 100)

        store, done = start(), threading.Event()
        busy = threading.Thread(target=keep_busy, daemon=True)
        busy.start()
        for _ in range(10):
            descend(1)
        done.set()
        busy.join()
    """
    assert run_script(script, target(RAM)).stderr == ""


def test_a_child_that_lives_on_does_not_keep_its_parents_folder(home):
    script = """
        store, (waiting, held) = start(), os.pipe()
        if os.fork() == 0:
            os.close(held)
            os._exit(len(os.read(waiting, 1)))
        store.close()
        print(start().status()["tiers"][0]["state"])
    """
    assert run_script(script, ("open", {"tiers": [DISK]})).stdout == "ready\n"


def test_an_exit_with_everything_open_and_threads_at_work_is_clean(target):
    script = """
        import threading

        cache = start().cache("m", chunk_tokens=4)
        cache.put(TOKENS, CHUNKS)
        hit, working = cache.lookup(TOKENS), threading.Barrier(4)

        def work():
            working.wait()
            while True:
                try:
                    cache.lookup(range(100_000))
                    hit.read_into([bytearray(100)])
                except kvrack.Error:
                    pass

        for _ in range(3):
            threading.Thread(target=work, daemon=True).start()
        working.wait()
    """
    assert run_script(script, target(RAM)).stderr == ""


def test_an_exit_writes_what_a_dropped_store_had_queued(home):
    config = {"tiers": [RAM, DISK]}
    run_script('start().cache("m", chunk_tokens=4).put(TOKENS, CHUNKS)', ("open", config))
    with kvrack.open(config) as store:
        assert cached(store.cache("m", chunk_tokens=4), TOKENS) == 12


def test_a_call_that_hangs_lets_threads_run_ends_with_ctrl_c_and_does_not_stop_the_exit(target):
    script = """
        import signal, threading

        store, calling = start(), threading.Event()
        store.cache("m", chunk_tokens=4).put(TOKENS, CHUNKS)
        signal.signal(signal.SIGINT, signal.default_int_handler)
        # The other thread now gets the GIL only from a call that lets go of it.
        sys.setswitchinterval(3600)
        interrupt = lambda: calling.wait() and os.kill(os.getpid(), signal.SIGINT)
        threading.Thread(target=interrupt).start()
        try:
            calling.set()
            store.flush()
        except KeyboardInterrupt:
            print(store.status()["stored_chunks"])
    """
    assert run_script(script, target(RAM, hung("1h"))).stdout == "3\n"


def test_logs_reach_logging_in_a_parent_and_a_child_and_a_handler_may_call_back(home):
    script = """
        import logging, queue

        class Handler(logging.Handler):
            def emit(self, record):
                state = store.status()["tiers"][1]["state"]
                records.put(f"{record.levelname} {state} {record.getMessage()}")

        logging.getLogger("kvrack").addHandler(Handler())
        for generation in range(2):
            store, records = start(), queue.Queue()
            number = 0
            while records.empty():
                number += 1
                store.cache("m", chunk_tokens=1).put([number], CHUNKS[:1], wait=False)
            print(records.get(), flush=True)
            if generation == 1 or os.fork():
                break
        os._exit(0 if generation else os.wait()[1])
    """
    lines = run_script(script, ("open", {"tiers": [RAM, hung("10ms")]})).stdout.splitlines()
    assert len(lines) == 2
    assert all(line.startswith('WARNING bypassed tier "mock" is bypassed') for line in lines)
