"""The command line. It runs each part in a process of its own, so one crash loses nothing else."""

import argparse
import contextlib
import importlib
import importlib.util
import os
import signal
import subprocess
import sys
import time
import traceback
from collections.abc import Iterator
from pathlib import Path
from tempfile import TemporaryDirectory

from gpu_proof import driver
from gpu_proof.parts import PARTS, Part
from gpu_proof.report import PartReport, Report

# A rehearsal shares a few cores with other tests, and only a hang should end it.
_REHEARSAL_SECONDS = 500


def main() -> int:
    args = _parse()
    if args.child:
        return _be_part(args.child, args.out, args.rehearse)
    # The parts and their servers must end with this process.
    for ending in (signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(ending) != signal.SIG_IGN:
            signal.signal(ending, signal.default_int_handler)
    with contextlib.ExitStack() as folders:
        try:
            _check_machine(args.rehearse)
            with _writing("--dir"):
                scratch = folders.enter_context(TemporaryDirectory("", "kvrack-proof-", args.dir))
            with _writing("--out"):
                args.out.mkdir(parents=True, exist_ok=True)
                report = Report(args.out, args.rehearse, len(set(args.parts)))
        except (OSError, driver.DriverError, ImportError) as error:
            print(f"gpu-proof: {error}", file=sys.stderr)
            return 2
        # What a part leaves there goes with it, even if the part is killed.
        os.environ["TMPDIR"] = folders.enter_context(TemporaryDirectory(prefix="kvrack-"))
        try:
            for part in PARTS:
                if part.name in args.parts:
                    report.add(part, *_run(part, Path(scratch).resolve(), args.rehearse))
        except KeyboardInterrupt:
            print(f"gpu-proof: interrupted; {args.out} has the parts that ended", file=sys.stderr)
            return 1
    print(f"\n{report.markdown()}")
    return 0 if report.has_passed else 1


@contextlib.contextmanager
def _writing(option: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise OSError(f"{option}: {error}; give a folder that you can write to") from error


def _parse() -> argparse.Namespace:
    names = [part.name for part in PARTS]
    parser = argparse.ArgumentParser(
        description="Checks that kvrack is exact and fast on the first GPU of CUDA_VISIBLE_DEVICES."
    )
    add = parser.add_argument
    add("--out", type=Path, required=True, help="the folder for report.json and report.md")
    add("--rehearse", action="store_true", help="run the same code small, on host memory")
    add("--parts", nargs="+", choices=names, default=names, help="run only these parts")
    add("--dir", type=Path, help="where the disk tiers go (default: the temporary folder)")
    add("--child", choices=names, help=argparse.SUPPRESS)
    return parser.parse_args()


def _check_machine(is_rehearsal: bool) -> None:
    if not is_rehearsal:
        driver.Driver().check_is_real()
    for package in ("torch", "transformers"):
        if importlib.util.find_spec(package) is None:
            raise ImportError(f"it needs {package}; install that with pip")
    try:
        import kvrack
    except ImportError as error:
        raise ImportError(f"{error}; install kvrack, or run scripts/build-module") from error
    # The proof's servers must be this kvrack, and must not take up the tiers of the user's own.
    paths = [str(Path(kvrack.__file__).parents[1]), os.environ.get("PYTHONPATH", "")]
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, paths))
    for name in [name for name in os.environ if name.startswith("KVRACK_")]:
        del os.environ[name]
    os.environ |= {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1", "PYTHONUNBUFFERED": "1"}


def _run(part: Part, scratch: Path, is_rehearsal: bool) -> tuple[PartReport, float]:
    print(f"== {part.title}{' (rehearsal)' if is_rehearsal else ''}", flush=True)
    folder, started = scratch / part.name, time.monotonic()
    folder.mkdir()
    command = [sys.executable, sys.argv[0], "--child", part.name, "--out", str(folder)]
    limit = _REHEARSAL_SECONDS if is_rehearsal else part.seconds
    process = subprocess.Popen(command + ["--rehearse"] * is_rehearsal, start_new_session=True)
    try:
        problem = (
            f"its process ended with status {status}" if (status := process.wait(limit)) else ""
        )
    except subprocess.TimeoutExpired:
        problem = f"it was stopped after {limit} s"
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()
    report = PartReport(folder)
    if problem:
        report.check("It runs to its end", False, problem)
    return report, time.monotonic() - started


def _be_part(name: str, folder: Path, is_rehearsal: bool) -> int:
    report = PartReport(folder)
    try:
        from gpu_proof.machine import machine_for

        part = importlib.import_module(f"gpu_proof.parts.{name}")
        part.run(machine_for(is_rehearsal, folder), report)
    except Exception as error:
        traceback.print_exc()
        report.check("It runs to its end", False, f"{type(error).__name__}: {error}")
    return 0
