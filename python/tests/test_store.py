"""Puts, lookups and loads."""

import array
import ctypes
import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from rig import CHUNKS, DISK, RAM, TOKENS, cached, hung, run_script, until

import kvrack


def test_a_hit_is_the_longest_shared_prefix_and_leaves_other_buffers_untouched(cache):
    assert cached(cache, TOKENS) == 0
    assert cache.put(TOKENS, CHUNKS) == 3
    buffers = [bytearray(100) for _ in range(3)]
    with cache.lookup([*TOKENS[:9], 0, 0, 0]) as hit:
        assert (hit.tokens, hit.chunks) == (8, 2)
        assert hit.read_into(buffers[:1]) == 1
        assert hit.read_into(buffers) == 2
    assert buffers == [*CHUNKS[:2], bytes(100)]


def test_a_prompt_without_a_full_chunk_is_a_miss(cache):
    for tokens in ([], [1, 2, 3], np.array([], np.uint32)):
        assert cache.put(tokens, []) == 0
        assert cache.lookup(tokens).read_into([bytearray(1)]) == 0


def test_every_kind_of_integer_buffer_gives_the_keys_of_the_list(cache):
    cache.put(TOKENS, CHUNKS)
    packed = np.array(TOKENS, np.uint32)
    arrays = [order + kind + size for order in "<>" for kind in "iu" for size in "1248"]
    for tokens in [
        *(np.array(TOKENS, dtype) for dtype in arrays),
        tuple(TOKENS),
        range(100, 114),
        list(packed),
        bytes(TOKENS),
        array.array("I", TOKENS),
        (ctypes.c_long * 14)(*TOKENS),
        packed.repeat(2)[::2],
        packed[::-1].copy()[::-1],
        np.frombuffer(b"\0" + packed.tobytes(), np.uint32, offset=1),
    ]:
        assert cached(cache, tokens) == 12, tokens


def test_the_largest_token_is_kept_whole(cache):
    tokens = [2**32 - 1] * 4
    cache.put(tokens, CHUNKS[:1])
    assert cached(cache, np.array(tokens, np.uint32)) == 4
    assert cached(cache, np.array(tokens, np.int64)) == 4
    assert cached(cache, [2**31 - 1] * 4) == 0


def test_the_rows_of_an_array_are_chunks(cache):
    rows = np.random.default_rng(0).random((3, 5, 7))
    loaded = np.zeros_like(rows)
    cache.put(TOKENS, rows)
    assert cache.lookup(TOKENS).read_into(loaded) == 3
    assert (loaded == rows).all()


def test_each_field_of_the_identity_keeps_caches_apart(store):
    fields = dict.fromkeys(["model", "revision", "dtype", "layout", "adapter", "salt"], "a")
    store.cache(**fields, chunk_tokens=4).put(TOKENS, CHUNKS)
    assert cached(store.cache(**fields | {"salt": b"a"}, chunk_tokens=4), TOKENS) == 12
    assert cached(store.cache(**fields, chunk_tokens=2), TOKENS) == 0
    for name in fields:
        assert cached(store.cache(**fields | {name: "b"}, chunk_tokens=4), TOKENS) == 0


def test_clear_takes_one_salt_one_model_or_all(store):
    caches = [store.cache(model, salt=salt, chunk_tokens=4) for model in "ab" for salt in "xy"]
    for cache in caches:
        cache.put(TOKENS, CHUNKS)
    for scope, left in [
        ({"salt": "x"}, [0, 12, 0, 12]),
        ({"model": "a"}, [0, 0, 0, 12]),
        ({}, [0, 0, 0, 0]),
    ]:
        store.clear(**scope)
        assert [cached(cache, TOKENS) for cache in caches] == left


def test_a_lease_ends_with_a_close_or_with_its_last_reference(store, cache):
    cache.put(TOKENS, CHUNKS)
    closed, dropped = cache.lookup(TOKENS), cache.lookup(TOKENS)
    status = store.status()
    assert (status["leases"], status["hit_chunks"], status["tiers"][0]["chunks"]) == (2, 6, 3)
    closed.close()
    del dropped
    until(lambda: store.status()["leases"] == 0)


def test_what_was_flushed_is_there_after_a_restart_unless_it_is_damaged(start):
    store = start(RAM, DISK)
    store.cache("m", chunk_tokens=4).put(TOKENS, CHUNKS)
    store.flush()
    cache = start(RAM, DISK).cache("m", chunk_tokens=4)
    (data,) = Path("chunks").glob("*.data")
    with data.open("r+b") as file:
        os.pwrite(file.fileno(), b"\xff", file.read().index(CHUNKS[2]))
    buffers = [bytearray(100) for _ in range(3)]
    assert cache.lookup(TOKENS).read_into(buffers) == 2
    assert buffers == [*CHUNKS[:2], bytes(100)]


def test_a_put_that_does_not_wait_drops_and_counts(target):
    script = """
        store, chunks = start(), [bytes(8 << 20)] * 64
        accepted = store.cache("m", chunk_tokens=1).put(range(64), chunks, wait=False)
        print(accepted, store.status()["dropped_chunks"], flush=True)
        os._exit(0)
    """
    accepted, dropped = map(int, run_script(script, target(hung("1h"))).stdout.split())
    assert dropped == 64 - accepted > 0


def test_threads_share_a_store(cache):
    def round_trip(number):
        tokens, chunks = [number] * 8, np.full((2, 1000), number)
        loaded = np.zeros_like(chunks)
        cache.put(tokens, chunks)
        with cache.lookup(tokens) as hit:
            return hit.read_into(loaded) == 2 and (loaded == chunks).all()

    with ThreadPoolExecutor(8) as threads:
        assert all(threads.map(round_trip, range(1, 200)))


def test_a_config_is_a_dict_a_path_or_the_commands_own(home, monkeypatch):
    file = home / "kvrack.yaml"
    file.write_text("tiers: [{type: disk, capacity: 64MiB, options: {path: chunks}}]")
    tier = DISK | {"options": {"path": home / "chunks", "direct": False}, "name": None}
    with kvrack.open({"tiers": (tier,)}) as store:
        store.cache("m", chunk_tokens=4).put(TOKENS, CHUNKS)
    monkeypatch.setenv("KVRACK_CONFIG", str(file))
    for config in (file, "kvrack.yaml", None):
        with kvrack.open(config) as store:
            assert cached(store.cache("m", chunk_tokens=4), TOKENS) == 12


def test_clients_share_a_server_and_miss_while_it_is_gone(serve):
    server = serve(RAM)
    with kvrack.connect(server.socket) as reader:
        with kvrack.connect(server.socket) as writer:
            writer.cache("m", chunk_tokens=4).put(TOKENS, CHUNKS)
        cache = reader.cache("m", chunk_tokens=4)
        assert cached(cache, TOKENS) == 12
        server.stop()
        assert (cached(cache, TOKENS), cache.put(TOKENS, CHUNKS)) == (0, 0)
        with pytest.raises(kvrack.Error, match=r"kvrack\.sock"):
            kvrack.connect(server.socket)
        serve(RAM)
        until(lambda: cache.put(TOKENS, CHUNKS) == 3)


def test_a_prompt_is_pinned_prefetched_and_unpinned(store, cache):
    cache.put(TOKENS[:8], CHUNKS[:2])
    assert cache.pin(TOKENS, seconds=3600) == 8
    [pin] = store.status()["pins"]
    assert pin["tokens"] == 12 and pin["expires"] is not None
    assert cache.prefetch(TOKENS) == 8
    assert [cache.unpin(TOKENS), cache.unpin(TOKENS)] == [True, False]
    for seconds in (0, -1, float("nan"), float("inf")):
        with pytest.raises(kvrack.InputError, match="give a positive number"):
            cache.pin(TOKENS, seconds)
