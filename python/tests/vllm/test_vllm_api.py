"""A vLLM that has moved something is refused with one message, and no guard goes quiet."""

import importlib.metadata
import importlib.util
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from engines import Failed, prompt
from rig import RAM

import kvrack
from kvrack.vllm import _api

pytestmark = pytest.mark.newest
VLLM = Path(importlib.util.find_spec("vllm").origin).parent
DIFF = Path(__file__).parents[3] / "scripts/vllm-api-diff.py"


def copy_with(folder, file, old, new):
    """The files of vLLM that kvrack relies on, with one of them edited."""
    for place in (place for table in _api.TABLES for place in table):
        path = folder / "vllm" / place.partition(":")[0]
        path.parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(VLLM / place.partition(":")[0], path)
    edited = folder / "vllm" / file
    assert old in edited.read_text()
    edited.write_text(edited.read_text().replace(old, new))
    return folder / "vllm"


def move_reload_weights():
    from vllm.v1.worker.gpu_worker import Worker
    from vllm.v1.worker.worker_base import WorkerBase

    for kind in (Worker, WorkerBase):
        if "reload_weights" in vars(kind):
            del kind.reload_weights


@pytest.mark.parametrize(
    ("file", "name"),
    [
        ("v1/engine/core.py", "_reset_caches"),
        ("v1/core/sched/scheduler.py", "deferred_frees"),
        ("v1/worker/gpu_worker.py", "finish_weight_update"),
    ],
)
def test_a_moved_part_is_found_in_the_source_and_by_the_script(home, file, name):
    assert _api.missing(VLLM) == []
    moved = copy_with(home, file, name, "elsewhere")
    [missing] = _api.missing(moved)
    assert missing.endswith(f".{name}")

    run = subprocess.run([sys.executable, DIFF, VLLM, moved], capture_output=True, text=True)
    assert run.returncode == 1 and f"removed  {missing}" in run.stdout, run.stderr


def test_the_script_shows_a_changed_signature_and_nothing_for_one_release(home):
    def diff(new):
        return subprocess.check_output([sys.executable, DIFF, VLLM, new], text=True)

    base = "distributed/kv_transfer/kv_connector/v1/base.py"
    changed = copy_with(home, base, "def wait_for_save(self", "def wait_for_save(self, stream")
    assert "wait_for_save(self, stream)" in diff(changed)
    assert diff(VLLM).startswith("Nothing")


def test_such_a_vllm_gets_one_message_and_runs_without_kvrack(engine, serve, home):
    version = importlib.metadata.version("vllm").partition("+")[0]
    message = f"kvrack {kvrack.__version__} cannot serve vLLM {version}.*, which lacks .*"
    server = serve(RAM)
    with pytest.raises(Failed, match=message + "Worker.reload_weights"):
        engine(server, before=move_reload_weights)
    assert engine(None, before=move_reload_weights).ask(prompt(1, 10)).cached == 0

    moved = copy_with(home, "v1/core/sched/scheduler.py", "deferred_frees", "elsewhere")
    script = f"""if True:
        import vllm
        from vllm.engine.arg_utils import EngineArgs
        vllm.__file__ = {str(moved / "__init__.py")!r}
        transfer = {{"kv_connector": "KvrackConnector", "kv_role": "kv_both"}}
        EngineArgs(model=".", kv_transfer_config=transfer).create_engine_config()
    """
    run = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert run.returncode == 1 and "Traceback" not in run.stdout + run.stderr
    assert "lacks vllm.v1.core.sched.scheduler.Scheduler.deferred_frees. Upgrade" in run.stderr


def test_without_its_plugin_it_does_not_start(engine, serve, monkeypatch):
    monkeypatch.setenv("VLLM_PLUGINS", "other")
    with pytest.raises(Failed, match="if VLLM_PLUGINS is set, add kvrack"):
        engine(serve(RAM), module="kvrack.vllm")
