"""`kvrack.native_storage_ops`. Rust holds the logic against brute force; this is the interface."""

import array
import collections
import contextlib
import os
import select

import numpy as np
import pytest

from kvrack.native_storage_ops import (
    Bitmap,
    ParallelPatternMatcher,
    PeriodicEventNotifier,
    RangePatternMatcher,
    TTLLock,
    fold,
    unfold,
)


def bits(text):
    bitmap = Bitmap(size=len(text))
    bitmap.batched_set(indices=(index for index, bit in enumerate(text) if bit == "1"))
    return bitmap


def test_a_bitmap_ignores_what_is_past_its_size():
    bitmap = Bitmap(6, prefix_bits=2)
    bitmap.set_range(start=4, end=2**70)
    bitmap.batched_set([6, 2**70])
    bitmap.clear(index=5)
    bitmap.set(index=6)
    assert (repr(bitmap), repr(~bitmap), repr(Bitmap(2, 9))) == ("110010", "001101", "11")
    assert (bitmap.test(4), bitmap.test(6)) == (True, False)
    assert (repr(bitmap & bits("011")), repr(bitmap | bits("011"))) == ("010", "111")
    assert (bitmap.popcount(), bitmap.count_leading_ones(), bitmap.count_leading_zeros()) == (
        3,
        2,
        0,
    )
    assert (bitmap.highest_set_bit(), Bitmap(3).highest_set_bit()) == (4, -1)
    assert (bitmap.get_indices_list(), bitmap.get_indices_set()) == ([0, 1, 4], {0, 1, 4})
    assert (bitmap.gather(items=list("abcde")), bitmap.gather(("a", "b"))) == (
        list("abe"),
        list("ab"),
    )


def test_fold_and_unfold():
    assert repr(fold(bits("1101"), 4, 1, [1])) == "11101"
    assert repr(fold(found=bits("1101"), num_chunks=4, num_ranks=1, group_windows=(0,))) == "11100"
    assert repr(fold(bits("11"), 2, 2, [-1])) == "110"
    assert repr(unfold(hit_length=9, num_chunks=3, num_ranks=1, group_windows=[-1, 1])) == "111001"


@pytest.mark.parametrize(
    "form",
    [
        list,
        tuple,
        collections.UserList,
        lambda it: array.array("i", it),
        np.array,
        lambda it: np.array(it, np.int8),
    ],
)
def test_matchers_take_sequences_and_buffers(form):
    assert ParallelPatternMatcher(form([-1, -1])).match(data=form([-1, -1, -1])) == [0, 1]
    assert RangePatternMatcher(form([1]), form([2])).match(form([1, 1, 2, 2, 1])) == [(0, 3)]
    ones = RangePatternMatcher(start_pattern=[1], end_pattern=[1])
    assert ones.match(form([1] * 5)) == [(0, 2), (2, 4)]


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda: Bitmap(2**40), "over the limit"),
        (lambda: Bitmap(3).set(-1), "negative"),
        (lambda: fold(Bitmap(1), 2**40, 2**40, [1]), "over the limit"),
        (lambda: unfold(1, 2**70, 1, [1]), "over the limit"),
        (lambda: ParallelPatternMatcher([]), "empty"),
        (lambda: ParallelPatternMatcher([1]).match([2**31]), r"data\[0\] is 2147483648"),
        (
            lambda: ParallelPatternMatcher([1]).match(np.array([2**31], np.uint32)),
            "out of the range",
        ),
        (lambda: ParallelPatternMatcher([1]).match(np.array([2**31])), "out of the range"),
        (lambda: RangePatternMatcher([], [1]), "start pattern has 0"),
        (lambda: RangePatternMatcher([1], [1] * 6), "end pattern has 6"),
        (lambda: TTLLock(-1), "0 or more"),
    ],
)
def test_a_bad_value_is_a_value_error_that_names_it(call, cause):
    with pytest.raises(ValueError, match=cause):
        call()


def test_a_lock_counts_and_one_without_a_lifetime_never_holds():
    lock, never = TTLLock(), TTLLock(ttl_second=0)
    states = []
    for step in (lock.unlock, lock.lock, lock.lock, lock.unlock, lock.reset, never.lock):
        step()
        states.append(lock.is_locked() or never.is_locked())
    assert states == [False, True, True, True, False, False]


@pytest.fixture
def pipe():
    ends = os.pipe()
    yield ends
    PeriodicEventNotifier.shutdown()
    for end in ends:
        os.close(end)


def readable(fd, timeout=60):
    return bool(select.select([fd], [], [], timeout)[0])


def test_the_first_descriptor_is_signalled_at_once_and_a_second_create_does_nothing(pipe):
    assert PeriodicEventNotifier.get() is None
    PeriodicEventNotifier.create(interval_ms=10**9, use_eventfd=True)
    PeriodicEventNotifier.create(1, False)
    notifier = PeriodicEventNotifier.get()
    notifier.register_fd(fd=pipe[1])
    assert readable(pipe[0])
    assert os.read(pipe[0], 99) == (1).to_bytes(8, "little")
    notifier.set_interval_ms(interval_ms=0)
    assert readable(pipe[0])


def test_full_and_closed_descriptors_harm_nothing_and_no_write_follows_unregistering(pipe):
    def let_rounds_pass():
        for _ in range(3):
            assert readable(pipe[0])
            os.read(pipe[0], 1 << 16)

    full, unread, left = os.pipe(), os.pipe(), os.pipe()
    os.set_blocking(full[1], False)
    with contextlib.suppress(BlockingIOError):
        while True:
            os.write(full[1], bytes(4096))
    os.set_blocking(full[1], True)
    os.close(unread[0])
    PeriodicEventNotifier.create(1, False)
    notifier = PeriodicEventNotifier.get()
    for fd in (full[1], unread[1], left[1], pipe[1], 10**6, -1):
        notifier.register_fd(fd)
    let_rounds_pass()
    notifier.unregister_fd(fd=left[1])
    notifier.unregister_fd(10**6)
    assert set(os.read(left[0], 1 << 16)) == {1}
    let_rounds_pass()
    assert not readable(left[0], 0)

    PeriodicEventNotifier.shutdown()
    PeriodicEventNotifier.shutdown()
    notifier.register_fd(left[1])
    assert PeriodicEventNotifier.get() is None
    assert not readable(left[0], 0)
    for fd in (*full, unread[1], *left):
        os.close(fd)
