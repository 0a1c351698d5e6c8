"""What every benchmark here is timed and compared by.

The sides take turns to go first, so that a machine's drift hits them all alike.
"""

import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple, TypeVar

Result = TypeVar("Result")


class Comparison(NamedTuple):
    """Medians over the rounds."""

    cost: float
    baseline_cost: float
    ratio: float
    """Above 1, the work cost less than its baseline."""
    spread: tuple[float, float]
    """The lower and the upper quartile of the ratio."""


def timed(work: Callable[[], Result]) -> tuple[float, Result]:
    started = time.perf_counter()
    result = work()
    return time.perf_counter() - started, result


def take_turns(
    sides: Mapping[str, Callable[[], Result]], rounds: int, warm_up: int = 1
) -> dict[str, list[Result]]:
    """What each side gave in each round after the warm-up. The order reverses after each round."""
    results: dict[str, list[Result]] = {name: [] for name in sides}
    for number in range(-warm_up, rounds):
        for name in list(sides)[:: -1 if number % 2 else 1]:
            results[name].append(sides[name]())
    return {name: each[warm_up:] for name, each in results.items()}


def compare(ours: Sequence[float], baseline: Sequence[float]) -> Comparison:
    ratios = [theirs / mine for mine, theirs in zip(ours, baseline, strict=True)]
    low, ratio, high = (
        statistics.quantiles(ratios, method="inclusive") if ratios[1:] else ratios * 3
    )
    return Comparison(statistics.median(ours), statistics.median(baseline), ratio, (low, high))


def paired(
    rounds: int,
    ours: Callable[[], Sequence[float]],
    baseline: Callable[[], Sequence[float]],
    warm_up: int = 1,
) -> list[Comparison]:
    """Each side gives the costs of the same pieces of work. This compares them piece by piece."""
    sides = take_turns({"ours": ours, "baseline": baseline}, rounds, warm_up).values()
    mine, theirs = (zip(*side, strict=True) for side in sides)
    return [compare(*piece) for piece in zip(mine, theirs, strict=True)]
