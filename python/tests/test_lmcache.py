"""The plugin for LMCache, called as LMCache's server calls it."""

import contextlib
import ctypes
import os
import select
import signal

import pytest
from rig import DISK, PATIENCE, RAM, hung, until

import kvrack
from kvrack import lmcache


def key(chunk, model="org/m", rank=0, group=0, salt=None):
    return "@".join([model, f"{rank:08x}", f"{group:x}", f"{chunk:064x}", *filter(None, [salt])])


def view(data):
    """LMCache's have the format <B."""
    return memoryview((ctypes.c_ubyte * len(data)).from_buffer_copy(data))


class Caller:
    def __init__(self, **params):
        self.connector = lmcache.Connector(**{"revision": "1"} | params)
        self.completions = {}

    def wait(self, number):
        while number not in self.completions:
            assert select.select([self.connector.event_fd()], [], [], PATIENCE)[0]
            self.completions |= {each: rest for each, *rest in self.connector.drain_completions()}
        return self.completions.pop(number)

    def set(self, chunks):
        views = [view(chunk) for chunk in chunks.values()]
        return self.wait(self.connector.submit_batch_set(list(chunks), views))[0]

    def exists(self, *keys):
        return self.wait(self.connector.submit_batch_exists(keys))[2]

    def get(self, *keys, size=4096):
        """The bytes of each key, or `None` if it missed and its buffer was left alone."""
        views = [view(b"\xee" * size) for _ in keys]
        _, _, loaded = self.wait(self.connector.submit_batch_get(keys, views))
        results = [bytes(each) for each in views]
        assert all(has or data == b"\xee" * size for has, data in zip(loaded, results, strict=True))
        return [data if has else None for has, data in zip(loaded, results, strict=True)]


def chunk(number, size=4096):
    return bytes([number]) * size


@pytest.fixture
def plug(target):
    """Gives a plugin on some tiers. It replaces the one before, as a restart does."""
    with contextlib.ExitStack() as running:

        def plug(*tiers, **params):
            running.close()
            function, argument = target(*tiers)
            caller = Caller(**{"config" if function == "open" else "socket": argument}, **params)
            running.callback(caller.connector.close)
            return caller

        yield plug


def test_each_key_has_a_result_of_its_own_even_past_a_gap(plug):
    plugin = plug(RAM)
    kept = [0, 1, 3, 50, 99]
    assert plugin.set({key(number): chunk(number) for number in kept})
    keys = [key(number) for number in range(100)]
    assert plugin.exists(*keys) == [number in kept for number in range(100)]
    assert plugin.get(*keys) == [chunk(number) if number in kept else None for number in range(100)]
    assert (plugin.exists(), plugin.get(), plugin.set({})) == ([], [], True)
    assert not select.select([plugin.connector.event_fd()], [], [], 0)[0]


def test_a_batch_may_mix_models_ranks_groups_tenants_and_lengths(plug):
    plugin = plug(RAM)
    keys = [key(1), key(1, model="n"), key(1, rank=1), key(1, group=1), key(1, salt="ü a")]
    assert plugin.set({each: chunk(at) for at, each in enumerate(keys)} | {key(2): b"odd"})
    assert plugin.get(*keys, key(1, salt="b")) == [*map(chunk, range(5)), None]
    assert plugin.get(key(2), size=3) == [b"odd"]


def test_a_close_keeps_all_that_was_submitted_for_the_same_revision(plug):
    plug(DISK).connector.submit_batch_set([key(1)], [view(chunk(1))])
    assert plug(DISK, revision="2").exists(key(1)) == [False]
    assert plug(DISK).get(key(1)) == [chunk(1)]


def test_a_damaged_chunk_misses_and_its_neighbours_load(plug, home):
    assert plug(DISK).set({key(number): chunk(number) for number in (1, 2, 3)})
    plug(RAM)
    for path in filter(lambda path: path.is_file(), (home / "chunks").rglob("*")):
        if (at := path.read_bytes().find(chunk(2))) >= 0:
            with path.open("r+b") as file:
                file.seek(at + 100)
                file.write(b"\0")
    assert plug(DISK).get(key(1), key(2), key(3)) == [chunk(1), None, chunk(3)]


def test_a_chunk_of_another_length_misses_and_the_log_says_why(plug, caplog):
    plugin = plug(RAM)
    assert plugin.set({key(1): chunk(1), key(1, rank=1): chunk(2, 2048)})
    assert plugin.get(key(1), key(1, rank=1), size=2048) == [None, chunk(2, 2048)]
    assert "stored with 4096 bytes, and is wanted with 2048" in caplog.text


@pytest.mark.parametrize("end", ["load", "deadline"])
def test_what_a_lookup_finds_is_kept_until(plug, monkeypatch, end):
    size = 1 << 20
    plugin = plug({"type": "cpu", "capacity": "4MiB", "eviction": "fifo"})
    clock = [0]
    monkeypatch.setattr(lmcache, "time", type("Time", (), {"monotonic": lambda: clock[0]}))

    def survives_a_flood(first):
        for number in range(first, first + 8):
            assert plugin.set({key(number): chunk(number, size)})
        # A load of another key beside it ends no lease.
        return plugin.get(key(1), key(0), size=size)[0] == chunk(1, size)

    assert plugin.set({key(1): chunk(1, size)})
    assert plugin.exists(key(0), key(1)) == [False, True]
    assert survives_a_flood(10)
    if end == "load":
        plugin.get(key(1), size=size)
    else:
        clock[0] = 6
    assert not survives_a_flood(20)


def test_a_tenant_can_be_cleared_and_a_lost_server_is_a_miss(serve):
    server = serve(RAM)
    plugin = Caller(socket=server.socket)
    keys = [key(1, salt="a"), key(1, salt="b")]
    assert plugin.set(dict.fromkeys(keys, chunk(1)))
    with kvrack.connect(server.socket) as store:
        store.clear(salt="a")
    assert plugin.exists(*keys) == [False, True]

    server.stop()
    assert (plugin.exists(*keys), plugin.get(*keys)) == ([False, False], [None, None])
    assert not plugin.set({key(2): chunk(2)})
    serve(RAM)
    until(lambda: plugin.set({key(2): chunk(2)}))
    plugin.connector.close()


def test_a_tier_that_hangs_holds_up_no_call(plug):
    plugin = plug(RAM, hung("200ms"))
    assert plugin.set({key(1): chunk(1)})
    # Only what RAM lacks is sought below it.
    assert plugin.exists(key(1), key(2)) == [True, False]
    assert plugin.get(key(1), key(2)) == [chunk(1), None]


def test_a_server_that_hangs_holds_up_no_call(serve):
    server = serve(RAM)
    plugin = Caller(socket=server.socket)
    chunks = {key(number): chunk(number) for number in range(100)}
    assert plugin.set(chunks)
    server.process.send_signal(signal.SIGSTOP)
    os.waitpid(server.process.pid, os.WUNTRACED)
    assert plugin.get(*chunks) == [None] * 100
    assert plugin.exists(*chunks) == [False] * 100
    assert not plugin.set({key(100): chunk(100)})
    plugin.connector.close()


@pytest.mark.parametrize(
    ("keys", "views", "message"),
    [
        (["m@0"], [b"x"], "key 0 is not model@rank@group@hash"),
        ([key(1), key(2)], [b"x"], "1 buffers were given for 2 keys"),
        ([key(1)], [b""], "0 bytes is empty"),
        ([key(1)], [memoryview(bytes(8))[::2]], "strided"),
    ],
)
def test_a_bad_batch_completes_with_its_reason(plug, keys, views, message):
    plugin = plug(RAM)
    is_ok, error, _ = plugin.wait(plugin.connector.submit_batch_set(keys, views))
    assert not is_ok
    assert message in error


def test_a_call_that_panics_completes_and_the_next_one_works(plug):
    class Panic(BaseException):
        """Stands in for PyO3's PanicException."""

    class Key(str):
        def split(self, *_):
            raise Panic("a bug")

    plugin = plug(RAM)
    assert plugin.wait(plugin.connector.submit_batch_exists([Key()])) == [False, "a bug", None]
    assert plugin.exists(key(1)) == [False]


def test_a_read_only_buffer_is_not_loaded_into_and_a_closed_plugin_refuses(plug, caplog):
    plugin = plug(RAM)
    assert plugin.set({key(1): chunk(1)})
    assert plugin.wait(plugin.connector.submit_batch_get([key(1)], [bytes(4096)]))[2] == [False]
    assert "read-only" in caplog.text
    plugin.connector.close()
    with pytest.raises(kvrack.ClosedError):
        plugin.exists(key(1))


@pytest.mark.parametrize(
    ("params", "message"),
    [
        ({}, "give either config"),
        ({"config": "a", "socket": "b"}, "give either config"),
        ({"sokcet": "b"}, "there is no key 'sokcet'"),
        ({"socket": 7}, "socket is 7"),
        ({"socket": "b", "revision": 2}, "revision is 2"),
        ({"config": "absent.yaml"}, "absent.yaml"),
    ],
)
def test_a_mistake_stops_the_start(home, params, message):
    with pytest.raises(kvrack.ConfigError, match=message):
        lmcache.Connector(**{"revision": "1"} | params)


def test_it_does_not_start_without_a_revision(home):
    """Nothing else tells float16 KV from bfloat16."""
    with pytest.raises(kvrack.ConfigError, match="revision is required"):
        lmcache.Connector(config={"tiers": [RAM]})
