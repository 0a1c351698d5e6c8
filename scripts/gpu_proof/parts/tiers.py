"""Round trips through the tiers that lie on a disk, and a few cases under compute-sanitizer."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import kvrack
from gpu_proof.machine import Machine
from gpu_proof.report import PartReport
from gpu_proof.server import serving
from gpu_proof.workload import LARGE, Workload


def run(machine: Machine, report: PartReport) -> None:
    workload = Workload(machine, LARGE, machine.size(64 << 20, 4 << 20))
    _through_disk(machine, report, workload)
    _under_sanitizer(machine, report)
    # It comes last, since cuFile may take the process down with it.
    _through_gds(machine, report, workload)


def _tier(machine: Machine, kind: str) -> dict[str, object]:
    return {"type": kind, "capacity": "256MiB", "options": {"path": str(machine.folder / kind)}}


def _through_disk(machine: Machine, report: PartReport, workload: Workload) -> None:
    tier, tokens = _tier(machine, "disk"), workload.prompt()
    workload.wipe()
    with (
        serving(machine.folder, tier, preallocate=False) as socket,
        kvrack.connect(socket) as store,
    ):
        workload.engine(store).save(tokens, workload.saved)
        store.flush()
    with (
        serving(machine.folder, tier, preallocate=False) as socket,
        kvrack.connect(socket) as store,
    ):
        workload.engine(store).load(tokens, workload.loaded)
    report.check(
        "A round trip through `disk`", workload.has_loaded(), "with a restart of the server"
    )


def _through_gds(machine: Machine, report: PartReport, workload: Workload) -> None:
    """It is embedded, since only then can chunks pass the pool by."""
    name, tokens = "A round trip through `gds`", workload.prompt()
    workload.wipe()
    try:
        store = kvrack.open({"state_dir": str(machine.folder), "tiers": [_tier(machine, "gds")]})
    except kvrack.Error as error:
        report.skip(name, str(error).replace(str(machine.folder), "."))
        return
    with store:
        engine = workload.engine(store)
        engine.save(tokens, workload.saved)
        store.flush()
        engine.load(tokens, workload.loaded)
        [tier] = store.status()["tiers"]
    detail = "; ".join([f"{tier['direct_chunks']} chunks passed the pool by", *tier["notices"]])
    report.check(name, workload.has_loaded(), detail.replace(str(machine.folder), "."))


def _under_sanitizer(machine: Machine, report: PartReport) -> None:
    name = "compute-sanitizer finds no stray access"
    folders = os.environ.get("PATH", "") + os.pathsep + "/usr/local/cuda/bin"
    command = [sys.executable, "-m", "gpu_proof.parts.exact", str(machine.folder), machine.device]
    if machine.is_rehearsal:
        name = "The sanitizer's cases pass without it"
    elif sanitizer := shutil.which("compute-sanitizer", path=folders):
        # torch makes calls of the driver that are meant to fail.
        options = "--error-exitcode 9 --report-api-errors no --target-processes application-only"
        command = [sanitizer, *options.split(), *command]
    else:
        report.skip(name, "it is not installed; it comes with the CUDA toolkit")
        return
    path = os.pathsep.join([str(Path(__file__).parents[2]), os.environ["PYTHONPATH"]])
    # Without torch's cache of memory, each allocation has its exact bounds.
    environment = os.environ | {"PYTHONPATH": path, "PYTORCH_NO_CUDA_MEMORY_CACHING": "1"}
    ran = subprocess.run(command, env=environment, stdout=subprocess.PIPE, text=True)
    print(ran.stdout[-4000:], end="")
    if "Device not supported" in ran.stdout:
        report.skip(name, "it does not support this device, as in some sandboxes")
    else:
        report.check(name, ran.returncode == 0, f"it ended with status {ran.returncode}")
