"""The paired rounds that the benchmarks in scripts/ share."""

import itertools
import runpy
from pathlib import Path

HARNESS = runpy.run_path(str(Path(__file__).parents[2] / "scripts/harness.py"))


def test_sides_take_turns_and_the_warm_up_does_not_count():
    side = itertools.count().__next__
    assert HARNESS["take_turns"]({"a": side, "b": side}, 3) == {"a": [2, 5, 6], "b": [3, 4, 7]}


def test_each_piece_gets_the_median_of_its_ratios():
    ours, baseline = iter([[1, 3], [4, 3], [2, 3]]), iter([[2, 6], [4, 6], [10, 6]])
    compared = HARNESS["paired"](3, ours.__next__, baseline.__next__, warm_up=0)
    assert compared == [(2, 4, 2, (1.5, 3.5)), (3, 6, 2, (2, 2))]
    assert HARNESS["compare"]([2], [1]) == (2, 1, 0.5, (0.5, 0.5))
