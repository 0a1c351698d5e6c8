"""Each mistake gets an error that names it, and the store goes on."""

import itertools
from collections.abc import Sequence

import numpy as np
import pytest
from rig import CHUNKS, RAM, TOKENS, cached, refused

import kvrack
from kvrack.native_storage_ops import Bitmap, fold, unfold


def test_tokens_must_be_integers_of_32_bits(cache):
    for tokens, message in [
        ([1, -1], r"tokens\[1\] is -1, out of the range"),
        ([2**32], r"tokens\[0\] is 4294967296"),
        ([2**100], "out of the range"),
        (np.array([1, 2, 3, 4, -5], np.int32), r"tokens\[4\] is -5"),
        (np.array([-1], np.int8), "is -1"),
        (np.array([-2], ">i8"), "is -2"),
        (np.array([2**32]), "is 4294967296"),
        (np.array([2**64 - 1], np.uint64), "is 18446744073709551615"),
        ([1.0], r"tokens\[0\] is of type float"),
        (np.ones(4, np.float32), "must be integers"),
        (np.ones(4, bool), "must be integers"),
        (np.ones((1, 4), np.uint32), "2 dimensions"),
        (np.array(4), "single number"),
        ("text", "of type str"),
        (None, "of type NoneType"),
        (range(2**80), "over the limit"),
        (np.broadcast_to(np.uint32(1), 2**40), "over the limit"),
    ]:
        with refused(message):
            cache.lookup(tokens)
        with refused(message):
            cache.put(tokens, CHUNKS)


def test_a_put_takes_one_contiguous_buffer_for_each_chunk(cache):
    for chunks, message in [
        (CHUNKS[:2], "2 buffers were given for 3 chunks"),
        (CHUNKS * 2, "6 buffers were given for 3 chunks"),
        ([b"ab", b"ab", b"a"], "buffer 2 has 1 bytes"),
        ([b""] * 3, "0 bytes"),
        (np.ones((3, 8))[:, ::2], r"chunks\[0\] is strided"),
        (np.ones((3, 8), object), "pointers"),
        (["a"] * 3, r"chunks\[0\] is of type str"),
        (b"abc", r"chunks\[0\] is of type int"),
        (None, "a buffer for each chunk"),
    ]:
        with refused(message):
            cache.put(TOKENS, chunks)
    assert cached(cache, TOKENS) == 0


def test_destinations_are_writable_contiguous_apart_and_of_the_chunks_size(cache):
    cache.put(TOKENS, CHUNKS)
    memory = np.zeros(300, np.uint8)
    with cache.lookup(TOKENS) as hit:
        for buffers, message in [
            ([memory[:99]], "buffer 0 has 99 bytes, and its chunk has 100"),
            ([memory[:101]], "buffer 0 has 101 bytes"),
            ([memory[:100], bytes(100)], r"buffers\[1\] is read-only"),
            ([memory[:200:2]], r"buffers\[0\] is strided"),
            ([memory[:100].reshape(10, 10).T], "strided"),
            (
                [memory[99:199], memory[200:], memory[:100]],
                r"buffers\[2\] and buffers\[0\] overlap",
            ),
            ([memory[:100]] * 2, "overlap"),
        ]:
            with refused(message):
                hit.read_into(buffers)
        assert not memory.any()
        assert hit.read_into(memory.reshape(3, 100)) == 3


def test_an_endless_iterable_is_refused_before_it_fills_the_memory(cache):
    class Endless(Sequence):
        def __len__(self):
            return 4

        def __getitem__(self, index):
            return 1

    assert cache.put(TOKENS, iter(CHUNKS)) == 3
    with cache.lookup(TOKENS) as hit:
        assert hit.read_into(bytearray(100) for _ in range(3)) == 3
        for call in [
            lambda: cache.put(TOKENS, itertools.repeat(b"x")),
            lambda: hit.read_into(bytearray(100) for _ in itertools.count()),
            lambda: cache.lookup(Endless()),
            lambda: Bitmap(8).batched_set(itertools.repeat(1)),
            lambda: Bitmap(8).gather(range(2**40)),
            lambda: fold(Bitmap(8), 8, 1, range(2**40)),
            lambda: unfold(8, 8, 1, range(2**40)),
        ]:
            with refused("over the limit of .* items"):
                call()


def test_an_identity_and_a_scope_are_checked(store):
    for arguments, message in [
        ({"model": ""}, "model's name is empty"),
        ({"chunk_tokens": 0}, "chunk_tokens is 0"),
        ({"chunk_tokens": -1}, "chunk_tokens is -1"),
        ({"salt": 7}, "salt is of type int"),
        ({"revision": "x" * 70_000}, "limit of 64 KiB"),
    ]:
        with refused(message):
            store.cache(**{"model": "m"} | arguments)
    with refused("not both"):
        store.clear(model="m", salt="s")


def test_nothing_works_after_a_close_but_another_close(store, cache):
    closed, left_open = cache.lookup(TOKENS), cache.lookup(TOKENS)
    closed.close()
    with pytest.raises(kvrack.ClosedError, match="the hit is closed"):
        closed.read_into([])
    store.close()
    for call in [
        store.flush,
        store.status,
        store.clear,
        store.__enter__,
        lambda: store.cache("m"),
        lambda: cache.put(TOKENS, CHUNKS),
        lambda: cache.lookup(TOKENS),
        lambda: left_open.read_into([]),
    ]:
        with pytest.raises(kvrack.ClosedError, match="the store is closed"):
            call()
    for thing in (store, closed, left_open):
        thing.close()


def test_a_mistake_in_the_config_names_its_place(home):
    endless = {}
    endless["tiers"] = endless
    for config, message in [
        ("absent.yaml", r"absent\.yaml: cannot be read"),
        (7, "give a path or a dict"),
        ({}, "tiers"),
        ({"tiers": [RAM | {"capacity": 4096}]}, "unit"),
        ({"tiers": [RAM | {"capacity": {1}}]}, r"tiers\[0\]\.capacity: this set"),
        ({"tiers": [{1: 2}]}, r"tiers\[0\]: give str for each key"),
        (endless, "32 levels"),
        ({"tiers": ["x" * 100_000] * 10_000}, r"tiers\[11\]: .* 1 MiB"),
    ]:
        with pytest.raises(kvrack.ConfigError, match=message):
            kvrack.open(config)


def test_every_error_is_a_kvrack_error():
    for error in (kvrack.ClosedError, kvrack.ConfigError, kvrack.InputError):
        assert issubclass(error, kvrack.Error)


def test_none_clears_nothing_and_odd_salts_and_huge_numbers_are_no_surprise(store):
    odd = store.cache("model", chunk_tokens=1, salt="\ud800")
    assert odd.put([1], [b"x"]) == 1
    for scope in ("model", "salt"):
        with refused("None names nothing"):
            store.clear(**{scope: None})
    with refused("too large"):
        store.cache("model", chunk_tokens=2**64)
    assert odd.lookup([1]).chunks == 1
    store.clear(salt="\ud800")
    assert odd.lookup([1]).chunks == 0


def test_a_list_is_read_alike_before_and_after_an_item_that_is_no_plain_int(cache):
    tokens = [7, 1 << 31, 0] * 200
    cache.put(tokens, [b"a"] * 150)
    mixed = [*tokens[:2], False, *tokens[3:]]
    with cache.lookup(mixed) as hit, cache.lookup(tokens) as plain:
        assert hit.chunks == plain.chunks == 150
    with pytest.raises(kvrack.InputError, match=r"\[4\] is 18446744073709551616"):
        cache.lookup([1, 2, True, 3, 1 << 64])
