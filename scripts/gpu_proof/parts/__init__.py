"""The parts of the proof. Each is a module with a function `run(machine, report)`."""

from typing import NamedTuple


class Part(NamedTuple):
    name: str
    title: str
    seconds: int
    """Its deadline. Together they stay under ten minutes. The first also pays for a cold import."""


PARTS = [
    Part("link", "Driver and link", 60),
    Part("exact", "Bytes", 60),
    Part("order", "Order", 55),
    Part("arrays", "Arrays and elastic memory", 30),
    Part("model", "A real model", 75),
    Part("speed", "Speed", 120),
    Part("decode", "Beside a decode loop", 95),
    Part("tiers", "Sanitizer and disks", 100),
]
