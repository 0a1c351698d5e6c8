"""What is installed: the command, the stubs and the entry point. And the manual's examples."""

import json
import os
import re
import signal
import subprocess
import sys
from importlib import metadata, resources
from pathlib import Path

import pytest
from rig import COMMAND, PATIENCE, RAM, run_script

import kvrack

ROOT = Path(__file__).parents[2]


def run(*command):
    return subprocess.run(command, capture_output=True, text=True, timeout=PATIENCE)


def test_importing_and_opening_load_no_other_package(home):
    script = """
        start().cache("m", chunk_tokens=4).put(TOKENS, CHUNKS)
        print(sys.modules.keys() & {"numpy", "torch", "vllm", "kvrack.vllm"})
    """
    assert run_script(script, ("open", {"tiers": [RAM]})).stdout == "set()\n"
    assert not metadata.requires("kvrack")


@pytest.mark.parametrize("command", [COMMAND, [Path(sys.executable).with_name("kvrack")]])
def test_the_command_gives_its_results_and_exit_status(home, command):
    assert run(*command, "--version").stdout == f"kvrack {metadata.version('kvrack')}\n"
    config = home / os.fsdecode(b"not-utf-8-\xff.json")
    config.write_text(json.dumps({"tiers": [RAM]}))
    assert run(*command, "check", config).returncode == 0
    mistake = run(*command, "check", "absent.yaml")
    assert (mistake.returncode, mistake.stdout) == (2, "")
    assert "absent.yaml" in mistake.stderr


def test_ctrl_c_ends_a_command_that_waits(home):
    os.mkfifo("config.yaml")
    command = subprocess.Popen(
        [*COMMAND, "check", "config.yaml"],
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    )
    # This returns once the command has opened the other end.
    with open("config.yaml", "w"):
        command.send_signal(signal.SIGINT)
        assert command.wait(PATIENCE) == -signal.SIGINT


def test_ctrl_c_closes_the_server(serve):
    server = serve(RAM)
    server.process.send_signal(signal.SIGINT)
    assert server.process.wait(PATIENCE) == 0
    assert not server.socket.exists()


def test_the_stubs_are_shipped_and_match_the_module(home):
    assert (resources.files(kvrack) / "py.typed").is_file()
    (home / "allowed").write_text("kvrack._native.__all__")
    result = run(sys.executable, "-m", "mypy.stubtest", "--allowlist=allowed", "kvrack._native")
    assert result.returncode == 0, result.stdout


def test_vllm_finds_the_plugin():
    plugins = metadata.entry_points(group="vllm.general_plugins")
    assert plugins["kvrack"].value == "kvrack.vllm:register"


def test_the_examples_of_the_manual_run(serve):
    serve(RAM)
    manual = (ROOT / "docs/python.md").read_text()
    examples = re.findall(r"^```python\n(.*?)^```", manual, re.DOTALL | re.MULTILINE)
    assert examples
    for example in examples:
        result = run(sys.executable, "-c", example)
        assert result.returncode == 0, result.stderr
