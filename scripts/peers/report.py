"""What a case tells: rows of figures, notes and failures."""

import statistics
from collections.abc import Sequence
from dataclasses import dataclass

from .settings import GIB, MIB


@dataclass(frozen=True)
class Unit:
    """How a cost, which is in seconds or in bytes, is shown."""

    name: str
    scale: float = 1
    is_rate: bool = False

    def of(self, costs: Sequence[float]) -> float:
        cost = statistics.median(costs)
        return self.scale / cost if self.is_rate else self.scale * cost


MILLISECONDS, BYTES, MEBIBYTES = Unit("ms", 1e3), Unit("bytes"), Unit("MiB", 1 / MIB)
PERCENT = Unit("%", 100)


def throughput(size: int) -> Unit:
    return Unit("GiB/s", size / GIB, is_rate=True)


def figure(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:#.3g}".rstrip(".")


@dataclass(frozen=True)
class Row:
    case: str
    work: str
    value: float
    unit: str
    baseline: str
    baseline_value: float
    ratio: float
    # The lower and the upper quartile.
    ratio_spread: tuple[float, float]
    rounds: int

    def __str__(self) -> str:
        low, high = map(figure, self.ratio_spread)
        ratio = f"{figure(self.ratio)} ({low} to {high})"
        values = f"{figure(self.value):>6} {figure(self.baseline_value):>6} {self.unit:5}"
        return f"{self.case:10}{self.work:46}{values}  {ratio:22} {self.baseline}"


HEADING = f"{'Case':10}{'Work':46}kvrack   Peer {'':5}  {'Ratio (quartiles)':22} The peer"


@dataclass(frozen=True)
class Note:
    case: str
    text: str
    failed: bool = False

    def __str__(self) -> str:
        return f"{self.case:10}{'FAILED' if self.failed else 'note'}: {self.text}"
