"""Downloads, from a stand-in for the hub on loopback."""

import base64
import http.server
import json
import os
import signal
import subprocess
import threading
from pathlib import Path

import pytest
from client import running

BINARY = os.environ["KVRACK_TEST_CHAT"]
COMMIT = "c0" * 20
LOGINS = ["Bearer letmein", "Basic " + base64.b64encode(b"alice:hunter2").decode()]
CONFIG = {
    "model_type": "llama",
    "vocab_size": 8,
    "hidden_size": 8,
    "intermediate_size": 8,
    "num_hidden_layers": 1,
    "num_attention_heads": 1,
    "max_position_embeddings": 8,
    "rms_norm_eps": 1e-5,
}
INDEX = "model.safetensors.index.json"
FILES = {
    "config.json": json.dumps(CONFIG),
    "tokenizer.json": "{}",
    INDEX: json.dumps({"weight_map": {"a": "1.safetensors", "b": "2.safetensors"}}),
    "1.safetensors": "first",
    "2.safetensors": "second",
}


class Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        name = self.path.rpartition("/")[2]
        if self.headers["authorization"] not in LOGINS:
            return self.send_error(401)
        if name not in self.server.files:
            return self.send_error(404)
        content = self.server.files[name].encode()
        self.stall(name, "headers")
        self.send_response(200)
        self.send_header("x-repo-commit", self.server.commit)
        self.send_header("content-length", str(len(content) + (name == self.server.cut_short)))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(content[:1])
            self.stall(name, "body")
            self.wfile.write(content[1:])

    def stall(self, name, part):
        if self.server.stall_at == (name, part):
            self.server.stalled.set()
            self.server.resumed.wait()

    do_HEAD = do_GET


@pytest.fixture
def hub(tmp_path, monkeypatch):
    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.files, server.cut_short = dict(FILES), None
        server.commit, server.stall_at = COMMIT, None
        server.stalled, server.resumed = threading.Event(), threading.Event()
        monkeypatch.setenv("HF_ENDPOINT", f"http://127.0.0.1:{server.server_port}/")
        monkeypatch.setenv("HF_HOME", str(tmp_path))
        monkeypatch.setenv("HF_TOKEN", "letmein")
        monkeypatch.setenv("NO_PROXY", "127.0.0.1")
        threading.Thread(target=server.serve_forever).start()
        yield server
        server.resumed.set()
        server.shutdown()


def fetch():
    command = [BINARY, "--fetch", "--model", "acme/tiny"]
    return subprocess.run(command, capture_output=True, text=True)


def fetched():
    done = fetch()
    assert done.returncode == 0, done.stderr
    folder = Path(done.stdout.strip())
    assert folder == Path(os.environ["HF_HOME"], "hub/models--acme--tiny/snapshots", COMMIT)
    return {it.name: it.read_text() for it in folder.iterdir()}


def test_a_sharded_model_is_fetched_and_then_needs_no_hub(hub):
    assert fetched() == FILES
    hub.files.clear()
    assert fetched() == FILES


def test_a_download_that_was_cut_short_is_not_kept(hub):
    hub.cut_short = "2.safetensors"
    assert "2.safetensors" in fetch().stderr.partition("error:")[2]
    hub.cut_short = None
    assert fetched() == FILES


def test_a_gated_model_asks_for_a_token(hub, monkeypatch):
    monkeypatch.delenv("HF_TOKEN")
    assert "set HF_TOKEN" in fetch().stderr


def test_an_index_cannot_name_a_file_outside_its_folder(hub):
    hub.files[INDEX] = json.dumps({"weight_map": {"a": "../1.safetensors"}})
    assert "not a file beside it" in fetch().stderr


def test_no_message_shows_the_login_of_the_endpoint(hub, monkeypatch):
    host = f"127.0.0.1:{hub.server_port}"
    monkeypatch.delenv("HF_TOKEN")

    def check(endpoint, expected):
        monkeypatch.setenv("HF_ENDPOINT", endpoint)
        errors = fetch().stderr
        assert expected in errors
        assert "alice" not in errors and "hunter2" not in errors

    check(f"http://alice:hunter2x@{host}", "401")
    hub.commit = "none"
    check(f"http://alice:hunter2@{host}", "names no commit")
    hub.commit = COMMIT
    check(f"http://alice:hunter2@{host}", f"downloading http://{host}/acme/tiny/")
    for unclear in ("alice:hunter2@{}", "http://{0}/alice:hunter2@{0}", "http://{}?hunter2"):
        check(unclear.format(host), "HF_ENDPOINT must be")


@pytest.mark.parametrize("stall_at", [("config.json", "headers"), ("2.safetensors", "body")])
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
@pytest.mark.parametrize(
    ("flags", "status", "said"),
    [(["--json"], 0, '"shutdown"'), ([], 0, "was cancelled"), (["--fetch"], 1, "interrupted")],
)
def test_a_signal_stops_a_stalled_download(hub, tmp_path, flags, status, said, number, stall_at):
    hub.stall_at = stall_at
    command = [BINARY, "--model", "acme/tiny", "--cache", tmp_path / "cache", *flags]
    (tmp_path / "input").write_text('{"id": 1, "prompt": "hi"}\n')
    streams = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    with (
        (tmp_path / "input").open() as lines,
        subprocess.Popen(command, stdin=lines, **streams) as process,
    ):
        try:
            assert hub.stalled.wait(timeout=60)
            process.send_signal(number)
            assert said in process.communicate(timeout=60)[0]
        finally:
            process.kill()
    assert process.returncode == status
    kept = {it.name for it in tmp_path.glob("hub/*/snapshots/*/*")}
    assert kept <= FILES.keys() - {stall_at[0]}


def test_requests_that_share_a_stalled_download_can_each_be_cancelled(hub, tmp_path):
    hub.stall_at = ("2.safetensors", "body")
    with running(BINARY, "acme/tiny", tmp_path / "cache") as chat:
        first = chat.ask(id=1, prompt="hi")
        assert hub.stalled.wait(timeout=60)
        for name, responses in [(2, chat.ask(id=2, prompt="hi")), (1, first)]:
            chat.send(json.dumps({"cancel": name}))
            assert [(it["id"], it["kind"]) for it in responses] == [(name, "cancelled")]
