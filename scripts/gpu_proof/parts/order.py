"""Copies wait for the engine's stream, and none outlives its report."""

import time
from collections.abc import Callable

import torch

import kvrack
from gpu_proof.engine import Engine, new_prompt
from gpu_proof.machine import Machine, Work
from gpu_proof.report import PartReport
from gpu_proof.server import ram, serving

SAVED, LOADED = [1, 2], [3, 4]
# With pages of 8 KiB, by default the copy engine saves and the kernel loads.
SHAPE = (5, 1, 16, 512)


class Races:
    """In each race the engine works behind a slow kernel. It says whether the bytes are right."""

    def __init__(self, machine: Machine, store: kvrack.Store) -> None:
        self._machine = machine
        size = torch.Size(SHAPE).numel()
        self.allocations = machine.map_with_gaps(2, size)
        self._layers = [allocation[:size].view(SHAPE) for allocation in self.allocations]
        self.engine = Engine(machine, store, self._layers, 1)
        self._byte, self._number = machine.noise(1), 0
        self._replay = machine.capture(self._forward_pass)

    def save_behind_a_kernel(self) -> bool:
        return self._save_behind(lambda: self._machine.queue(self._forward_pass))

    def save_behind_a_graph(self) -> bool:
        return self._save_behind(self._replay)

    def load_behind_zeroing(self) -> bool:
        tokens = self._saved_prompt()
        self.engine.plan_load(tokens, LOADED)
        self._machine.queue_slow_kernel()
        self._machine.queue(lambda: self._fill(LOADED, 0))
        self.engine.finish()
        return self._holds(LOADED, self._number)

    def cancel_a_load(self) -> bool:
        """Once the load is reported, its blocks go to a request that writes zeroes."""
        tokens = self._saved_prompt()
        self.engine.plan_load(tokens, LOADED)
        self._machine.queue_slow_kernel()
        self.engine.step()
        self.engine.cancel_load()
        self.engine.finish()
        self._machine.queue(lambda: self._fill(LOADED, 0))
        self._machine.synchronize()
        time.sleep(0.001)
        return self._holds(LOADED, 0)

    def _save_behind(self, queue_forward_pass: Work) -> bool:
        tokens = self._next_round()
        self.engine.plan_save(tokens, SAVED)
        queue_forward_pass()
        self.engine.finish()
        self._machine.synchronize()
        self.engine.load(tokens, LOADED)
        return self._holds(LOADED, self._number)

    def _saved_prompt(self) -> list[int]:
        tokens = self._next_round()
        self._fill(SAVED, self._number)
        self._machine.synchronize()
        self.engine.save(tokens, SAVED)
        return tokens

    def _next_round(self) -> list[int]:
        """Each round writes another byte than the one before, and never 0."""
        self._number = self._number % 255 + 1
        self._byte.fill_(self._number)
        return new_prompt(len(SAVED))

    def _forward_pass(self) -> None:
        self._machine.queue_slow_kernel()
        for layer in self._layers:
            layer[SAVED[0] : SAVED[-1] + 1].copy_(self._byte)

    def _fill(self, blocks: list[int], byte: int) -> None:
        for layer in self._layers:
            layer[blocks[0] : blocks[-1] + 1].fill_(byte)

    def _holds(self, blocks: list[int], byte: int) -> bool:
        self._machine.synchronize()
        return all(
            bool((layer[blocks[0] : blocks[-1] + 1] == byte).all()) for layer in self._layers
        )


def run(machine: Machine, report: PartReport) -> None:
    rounds = machine.size(500, 10)
    with serving(machine.folder, ram(256 << 20)) as socket, kvrack.connect(socket) as store:
        races = Races(machine, store)
        ordered = {
            "A save right behind a slow kernel": races.save_behind_a_kernel,
            "A save right behind a graph's replay": races.save_behind_a_graph,
            "A load behind queued zeroing": races.load_behind_zeroing,
        }
        for name, race in (ordered | {"A cancelled load": races.cancel_a_load}).items():
            stale = _stale(race, rounds)
            report.check(
                name, stale == 0, f"{stale} of {rounds} rounds had a stale byte", stale=stale
            )

        races.engine.names_right_stream = False
        counts = [_stale(race, 10) for race in ordered.values()]
        detail = "{}, {} and {} of 10 rounds had a stale byte".format(*counts)
        report.check("Control: the first three go wrong with the wrong stream", all(counts), detail)
        races.engine.names_right_stream = True

        report.check(
            "Memory can be unmapped right after its last job",
            _unmaps(machine, store, races),
            "a save was under way, and the device worked on",
        )


def _stale(race: Callable[[], bool], rounds: int) -> int:
    return sum(not race() for _ in range(rounds))


def _unmaps(machine: Machine, store: kvrack.Store, races: Races) -> bool:
    """vLLM does this to sleep. A copy that ran later would fault, and fail all that follows."""
    races.engine.plan_save(new_prompt(len(SAVED)), SAVED)
    machine.queue_slow_kernel()
    races.engine.step()
    machine.synchronize()
    races.engine.worker.settle(0)
    machine.unmap(races.allocations)
    return Races(machine, store).save_behind_a_kernel()
