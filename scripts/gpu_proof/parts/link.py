"""What the driver offers, and how fast the link is without kvrack."""

import torch
from harness import paired

import kvrack
from gpu_proof.machine import GIB, Machine
from gpu_proof.plain_copy import PlainCopy
from gpu_proof.report import PartReport


def run(machine: Machine, report: PartReport) -> None:
    for name, value in machine.facts().items():
        report.figure(name, value)
    report.figure("Versions", f"kvrack {kvrack.__version__}, torch {torch.__version__}")
    size = machine.size(GIB, 1 << 20)
    copy = PlainCopy(machine, size)
    out, back = (size / GIB / pair.cost for pair in paired(5, copy.round, copy.round))
    report.check(
        "A plain pinned copy arrives each way",
        torch.equal(copy.source, copy.target),
        f"{out:.1f} GiB/s to the host, and {back:.1f} GiB/s back",
        to_host_gib_s=out,
        to_device_gib_s=back,
    )
