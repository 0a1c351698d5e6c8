"""Contestants that take turns, and the comparison of their costs."""

import faulthandler
import statistics
import time
import traceback
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import TypeVar

from .report import Note, Row, Unit, figure, quartiles
from .settings import Settings

# The seconds after which a step counts as hung, and ends its case.
PATIENCE = 300

# Does one round's work, checks it, and gives the cost of each part.
Turn = Callable[[], Mapping[str, float]]
Result = TypeVar("Result")


def timed(work: Callable[[], Result]) -> tuple[float, Result]:
    started = time.perf_counter()
    result = work()
    return time.perf_counter() - started, result


def expect(holds: object, what: str) -> None:
    if not holds:
        raise RuntimeError(f"expected {what}")


def wait_for(holds: Callable[[], object], what: str) -> None:
    deadline = time.monotonic() + 30
    while not holds():
        expect(time.monotonic() < deadline, what)
        time.sleep(0.01)


@dataclass
class Match:
    """One case as it runs. A contestant that fails is reported, and loses only its own rows."""

    case: str
    settings: Settings
    rounds: int
    folder: Path
    tell: Callable[[Row | Note], None]
    cleanup: ExitStack
    costs: dict[str, dict[str, list[float]]] = field(default_factory=dict)

    def note(self, text: str) -> None:
        self.tell(Note(self.case, text))

    @contextmanager
    def attempt(self, name: str) -> Iterator[None]:
        faulthandler.dump_traceback_later(PATIENCE, exit=True)
        try:
            yield
        except Exception as error:
            traceback.print_exc()
            self.tell(Note(self.case, f"{name}: {type(error).__name__}: {error}", failed=True))

    def play(self, turns: Mapping[str, Turn], warm_up: int = 1) -> None:
        """Gives each a turn in every round, and reverses the order after each."""
        self.costs = {name: {} for name in turns}
        for number in range(-warm_up, self.rounds):
            for name in list(self.costs)[:: -1 if number % 2 else 1]:
                costs = None
                with self.attempt(name):
                    costs = turns[name]()
                if costs is None:
                    del self.costs[name]
                elif number >= 0:
                    for part, cost in costs.items():
                        self.costs[name].setdefault(part, []).append(cost)

    def ranked(self, names: Iterable[str], part: str) -> list[str]:
        """Those of them that finished, the cheapest first."""
        finished = [name for name in names if name in self.costs]
        return sorted(finished, key=lambda name: statistics.median(self.costs[name][part]))

    def compare(self, work: str, unit: Unit, part: str, ours: str, peers: Iterable[str]) -> None:
        """Tells a row against the best of `peers`."""
        ranked = self.ranked(peers, part)
        if ours not in self.costs or not ranked:
            return
        mine, theirs = self.costs[ours][part], self.costs[ranked[0]][part]
        low, ratio, high = quartiles([b / a for a, b in zip(mine, theirs, strict=True)])
        values = unit.of(mine), unit.name, ranked[0], unit.of(theirs)
        self.tell(Row(self.case, work, *values, ratio, (low, high), len(mine)))

    def list_all(self, work: str, unit: Unit, part: str, names: Iterable[str]) -> None:
        """Tells the medians of all that were tried."""
        ranked = self.ranked(names, part)
        medians = [f"{name} {figure(unit.of(self.costs[name][part]))}" for name in ranked]
        self.note(f"{work}, in {unit.name}: {'; '.join(medians)}")
