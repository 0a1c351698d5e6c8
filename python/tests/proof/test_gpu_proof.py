"""The rehearsal of scripts/gpu-proof.py passes, and each part fails on a fault that is planted."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

HERE = Path(__file__).parent
ROOT = HERE.parents[2]
# Built before any test changes the home folder.
STAND_IN = subprocess.check_output([ROOT / "tests/cuda/build"], text=True).strip()


@pytest.fixture
def prove(home, monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "1")

    def prove(*arguments, fault=None):
        if fault:
            (home / "sitecustomize.py").write_text(f"import planted; planted.{fault}()")
            folders = os.pathsep.join(map(str, [home, HERE, ROOT / "scripts"]))
            monkeypatch.setenv("PYTHONPATH", folders, prepend=os.pathsep)
        command = [sys.executable, ROOT / "scripts/gpu-proof.py", "--out", "out", *arguments]
        return subprocess.run(command, capture_output=True, text=True)

    return prove


def report():
    return json.loads(Path("out/report.json").read_text())


def rows(result):
    parts = report()["parts"]
    return {it["name"]: [r["name"] for r in it["rows"] if r["result"] == result] for it in parts}


def test_the_rehearsal_passes_and_calls_itself_one(prove, home, monkeypatch):
    monkeypatch.setenv("KVRACK_CONFIG", "the user's own, which is not there")
    run = prove("--rehearse")
    assert run.returncode == 0, run.stdout + run.stderr
    assert report()["rehearsal"] and report()["passed"]
    assert [len(names) for names in rows("passed").values()][:7] == [1, 6, 6, 2, 2, 2, 1]
    assert "A round trip through `disk`" in rows("passed")["tiers"]
    table = Path("out/report.md").read_text()
    assert table.startswith("This is a rehearsal") and "8 of the 8 parts passed." in table
    assert table in run.stdout and str(home) not in table
    assert {line.replace("\\|", "").count("|") for line in table.splitlines()[2:]} == {5}


@pytest.mark.parametrize(
    ("fault", "failures"),
    [
        (
            "wrong_byte",
            {
                "order": "A load behind queued zeroing",
                "model": "Logits after a load in a new process are bit-identical",
                "decode": "Those saves and loads are complete and exact",
                "tiers": "A round trip through `disk`",
            },
        ),
        (
            "stray_byte",
            {"exact": "Pages of 8 KiB", "tiers": "The sanitizer's cases pass without it"},
        ),
        ("dropped_saves", {"speed": "With 2 clients at once, no save is dropped"}),
        (
            "dead_link_and_one_stream",
            {
                "link": "A plain pinned copy arrives each way",
                "order": "Control: the first three go wrong with the wrong stream",
            },
        ),
    ],
)
def test_a_planted_fault_fails_the_check_that_is_meant_for_it(prove, fault, failures):
    run = prove("--rehearse", "--parts", *failures, fault=fault)
    assert run.returncode == 1 and not report()["passed"], run.stdout + run.stderr
    for part, check in failures.items():
        assert check in rows("failed")[part], run.stdout + run.stderr


def test_a_stall_falls_short_of_the_targets(prove):
    run = prove("--rehearse", "--parts", "speed", "decode", fault="stall")
    assert "Pages of 32 KiB, by default" in rows("short")["speed"], run.stdout + run.stderr
    assert "The step beside saves and loads, pages of 8 KiB" in rows("short")["decode"]
    assert "of the timings fell short of their targets" in run.stdout


def test_a_part_that_crashes_fails_and_loses_no_other(prove):
    assert prove("--rehearse", "--parts", "link", "exact", fault="crash").returncode == 1
    assert rows("failed") == {"link": [], "exact": ["It runs to its end"]}
    assert (
        "1 of the 8 parts passed, and 1 failed; 6 did not run" in Path("out/report.md").read_text()
    )


def test_a_run_that_is_cut_short_has_not_passed_and_leaves_nothing(prove, home, monkeypatch):
    (home / "tmp").mkdir()
    monkeypatch.setenv("TMPDIR", str(home / "tmp"))
    run = prove("--rehearse", "--parts", "link", "exact", fault="hang_up")
    assert run.returncode == 1 and "interrupted" in run.stderr
    assert not report()["passed"] and list(rows("passed")) == ["link"]
    assert not list((home / "tmp").iterdir())


def test_a_folder_that_cannot_be_written_is_named(prove):
    run = prove("--rehearse", "--dir", "missing")
    assert run.returncode == 2 and "--dir: " in run.stderr


def test_without_a_gpu_or_with_the_stand_in_it_is_an_error(prove, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    run = prove()
    assert run.returncode == 2 and "there is no GPU to use" in run.stderr

    monkeypatch.delenv("CUDA_VISIBLE_DEVICES")
    monkeypatch.setenv("LD_LIBRARY_PATH", STAND_IN, prepend=os.pathsep)
    run = prove()
    assert run.returncode == 2 and "is the stand-in" in run.stderr
    assert not Path("out").exists()
