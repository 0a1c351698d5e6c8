"""Every layout, page and way of copying gives the stored bytes, and touches no others."""

import itertools
import sys
from pathlib import Path
from typing import Any, NamedTuple

import torch

import kvrack
from gpu_proof.engine import Engine, new_prompt
from gpu_proof.machine import Machine, machine_for
from gpu_proof.report import PartReport
from gpu_proof.server import ram, serving


class Page(NamedTuple):
    name: str
    heads: int
    tokens: int
    content: int
    padding: int = 0


PAGES = [
    Page("8 KiB", 2, 8, 512),
    Page("32 KiB", 4, 16, 512),
    Page("256 KiB", 8, 64, 512),
    Page("73,728 bytes, as MLA has", 1, 64, 1152),
    Page("8,448 bytes, as an index has", 1, 64, 132),
    Page("135,680 bytes and padding, as a recurrent state has", 1, 1, 135_680, 60_928),
]
# The orders in memory of vLLM's layers, blocks, heads, tokens and content. Before a `|`, each layer
# is an allocation of torch's. Before a `:`, layers lie in reserved addresses with unmapped gaps.
LAYOUTS = ["LBNHC", "LBHNC", "BLNHC", "BLHNC", "BHLNC", "LHBNC", "L|BNHC", "L:BNHC", "L:BHNC"]
WAYS: dict[str, dict[str, Any]] = {
    "the kernel": {"kernel_threshold": sys.maxsize},
    "the copy engine": {"kernel_threshold": 0},
    "an unpinned pool": {"pins_pool": False},
}
LAYERS, BLOCKS, CHUNK_BLOCKS = 3, 20, 3
# Each table has blocks that are neighbours, and blocks that are not.
SAVED, LOADED, LOADED_IN_PART = [4, 5, 6, 11, 1, 9], [19, 2, 3, 14, 7, 8], [10, 12, 13, 17, 15, 16]


class Memory:
    """Some allocations, and the layers that lie in them."""

    def __init__(self, machine: Machine, layout: str, page: Page) -> None:
        sizes = {"L": LAYERS, "B": BLOCKS, "H": page.heads, "N": page.tokens, "C": page.content}
        self._is_split = not layout[1].isalpha()
        self._strides, size = {}, 1
        for axis in reversed(layout[2:] if self._is_split else layout):
            self._strides[axis] = size
            size = size * sizes[axis] + (page.padding if axis == "C" else 0)
        self._shape = [sizes[axis] for axis in "BHNC"]
        if ":" in layout:
            self.allocations = machine.map_with_gaps(LAYERS, size)
        else:
            self.allocations = [machine.noise(size) for _ in range(LAYERS if self._is_split else 1)]

    def layers(self, allocations: list[Any]) -> list[Any]:
        """The layers as they lie in `allocations`, which may be copies of its own."""
        if not self._is_split:
            allocations = [
                allocations[0][number * self._strides["L"] :] for number in range(LAYERS)
            ]
        strides = [self._strides[axis] for axis in "BHNC"]
        return [allocation.as_strided(self._shape, strides) for allocation in allocations]


def run(machine: Machine, report: PartReport) -> None:
    for page, wrong in wrong_cases(machine, LAYOUTS, PAGES).items():
        detail = f"{len(LAYOUTS)} layouts, each by {', '.join(WAYS)}"
        report.check(
            f"Pages of {page}", not wrong, f"wrong: {'; '.join(wrong)}" if wrong else detail
        )


def wrong_cases(machine: Machine, layouts: list[str], pages: list[Page]) -> dict[str, list[str]]:
    wrong: dict[str, list[str]] = {page.name: [] for page in pages}
    # Each connection maps the pool anew, so the second one's is never pinned.
    with (
        serving(machine.folder, ram(64 << 20)) as socket,
        kvrack.connect(socket) as pinned,
        kvrack.connect(socket) as unpinned,
    ):
        for page, layout in itertools.product(pages, layouts):
            memory = Memory(machine, layout, page)
            layers, engines = memory.layers(memory.allocations), {}
            for way, tuning in WAYS.items():
                store = pinned if tuning.get("pins_pool", True) else unpinned
                engines[way] = Engine(machine, store, layers, CHUNK_BLOCKS, **tuning)
            # One way saves and another loads, so a mistake cannot cancel itself out.
            for saver, loader in itertools.pairwise([*WAYS, next(iter(WAYS))]):
                if not is_exact(machine, memory, engines[saver], engines[loader]):
                    wrong[page.name].append(f"{layout}, saved by {saver} and loaded by {loader}")
    return wrong


def is_exact(machine: Machine, memory: Memory, saver: Engine, loader: Engine) -> bool:
    for allocation in memory.allocations:
        allocation.copy_(machine.noise(len(allocation)))
    expected = [allocation.clone() for allocation in memory.allocations]
    for layer in memory.layers(expected):
        layer[LOADED] = layer[SAVED]
        layer[LOADED_IN_PART[1:]] = layer[SAVED[1:]]
    tokens = new_prompt(len(SAVED))
    saver.save(tokens, SAVED)
    loader.load(tokens, LOADED)
    loader.load(tokens, LOADED_IN_PART, computed_blocks=1)
    return all(map(torch.equal, memory.allocations, expected))


def main() -> int:
    """A few of the cases, for compute-sanitizer. The arguments are a folder and a device."""
    machine = machine_for(sys.argv[2] == "cpu", Path(sys.argv[1]))
    wrong = wrong_cases(machine, ["BHLNC", "L|BNHC", "L:BNHC"], [PAGES[0], PAGES[4]])
    return int(any(wrong.values()))


if __name__ == "__main__":
    sys.exit(main())
