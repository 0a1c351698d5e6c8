"""Downloads, from a stand-in for the hub on loopback."""

import http.server
import json
import os
import subprocess
import threading
from pathlib import Path

import pytest

COMMIT = "c0" * 20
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
        if self.headers["authorization"] != "Bearer letmein":
            return self.send_error(401)
        if name not in self.server.files:
            return self.send_error(404)
        content = self.server.files[name].encode()
        self.send_response(200)
        self.send_header("x-repo-commit", COMMIT)
        self.send_header("content-length", str(len(content) + (name == self.server.cut_short)))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(content)

    do_HEAD = do_GET


@pytest.fixture
def hub(tmp_path, monkeypatch):
    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.files, server.cut_short = dict(FILES), None
        monkeypatch.setenv("HF_ENDPOINT", f"http://127.0.0.1:{server.server_port}/")
        monkeypatch.setenv("HF_HOME", str(tmp_path))
        monkeypatch.setenv("HF_TOKEN", "letmein")
        monkeypatch.setenv("NO_PROXY", "127.0.0.1")
        threading.Thread(target=server.serve_forever).start()
        yield server
        server.shutdown()


def fetch():
    command = [os.environ["KVRACK_TEST_CHAT"], "--fetch", "--model", "acme/tiny"]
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
