"""The benchmark against LMCache, on its cheapest case."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

SCRIPTS = Path(__file__).parents[3] / "scripts"


def test_lookups_are_compared_in_every_form(tmp_path):
    command = [sys.executable, "-m", "peers", "lookup", "--rounds=1", "--json", f"--dir={tmp_path}"]
    environment = os.environ | {"PYTHONPATH": str(SCRIPTS)}
    run = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert run.returncode == 0, run.stderr
    rows = json.loads(run.stdout)["rows"]
    assert {row["work"] for row in rows} == {
        f"{place}, {policy}, {form}"
        for place in ("embedded", "server")
        for policy in ("lru", "default policy")
        for form in ("u32 array", "list")
    }
    for row in rows:
        assert row["ratio"] == pytest.approx(row["baseline_value"] / row["value"])
