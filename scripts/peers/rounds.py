"""Contestants that take turns, and the comparison of their costs."""

import faulthandler
import statistics
import time
import traceback
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

from harness import compare, take_turns

from .report import Note, Row, Unit, figure
from .settings import Settings

# The seconds after which a step counts as hung, and ends its case.
PATIENCE = 300

# Does one round's work, checks it, and gives the cost of each part.
Turn = Callable[[], Mapping[str, float]]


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
        """Gives each a turn in every round, until it fails."""
        failed = set()

        def attempt(name: str) -> Mapping[str, float]:
            if name not in failed:
                with self.attempt(name):
                    return turns[name]()
            failed.add(name)
            return {}

        played = take_turns({name: partial(attempt, name) for name in turns}, self.rounds, warm_up)
        self.costs = {
            name: {part: [costs[part] for costs in rounds] for part in rounds[0]}
            for name, rounds in played.items()
            if name not in failed
        }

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
        _, _, ratio, spread = compare(mine, theirs)
        values = unit.of(mine), unit.name, ranked[0], unit.of(theirs)
        self.tell(Row(self.case, work, *values, ratio, spread, len(mine)))

    def list_all(self, work: str, unit: Unit, part: str, names: Iterable[str]) -> None:
        """Tells the medians of all that were tried."""
        ranked = self.ranked(names, part)
        medians = [f"{name} {figure(unit.of(self.costs[name][part]))}" for name in ranked]
        self.note(f"{work}, in {unit.name}: {'; '.join(medians)}")
