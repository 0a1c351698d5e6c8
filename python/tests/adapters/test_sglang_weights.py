"""SGLang's pages are named by the weights and adapters that its model runner holds."""

import contextlib
import json
import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import pytest
import torch
from rig import RAM
from safetensors.torch import save_file

import kvrack

V_PROJ = "model.layers.0.self_attn.v_proj"


def on_a_rank(work, *args, **options):
    from model_runner import Rank

    torch.set_num_threads(1)
    with contextlib.closing(Rank(*args, **options)) as rank:
        return work(rank)


@pytest.fixture
def run(serve):
    """Calls a function with a rank, in a new process. The two models differ in one number."""
    import model_runner  # noqa: F401
    from transformers import LlamaConfig, LlamaForCausalLM

    shape = {"hidden_size": 128, "intermediate_size": 256, "num_attention_heads": 2}
    model = LlamaForCausalLM(LlamaConfig(vocab_size=1024, num_hidden_layers=1, **shape)).bfloat16()
    model.save_pretrained("old")
    model.model.layers[0].self_attn.k_proj.weight.data[3, 4] += 1
    model.save_pretrained("new")
    socket = str(serve(RAM).socket)

    def run(work, model, **options):
        with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as process:
            return process.submit(on_a_rank, work, model, socket, **options).result()

    return run


def update(rank):
    assert rank.store("a")
    assert not rank.updater.update_weights_from_disk("absent", "auto")[0]
    rank.flush()
    assert rank.has("a") and rank.store("a")

    assert rank.updater.update_weights_from_disk("new", "auto")[0]
    assert not rank.has("a") and not rank.store("b")
    rank.flush()
    assert not rank.has("b") and rank.store("b")

    for load_format in (None, "direct"):
        rank.send("old")
        assert rank.has("a") and not rank.has("b")
        rank.send({"model.norm.weight": torch.zeros(128)}, load_format)
        assert not rank.has("a") and not rank.has("c") and rank.store("c")


def find_and_store(rank):
    found = [key for key in "abc" if rank.has(key)]
    assert rank.store("a")
    return found


def test_live_updates_rename_the_pages_and_nothing_is_stored_until_a_flush(run):
    run(update, "old")
    assert run(find_and_store, "new") == ["b"]


def test_new_content_at_an_adapters_path_misses(run):
    def serve_with(value):
        weights = {
            f"base_model.model.{V_PROJ}.lora_{name}.weight": torch.full(shape, value)
            for name, shape in {"A": (8, 128), "B": (128, 8)}.items()
        }
        save_file(weights, "adapter/adapter_model.safetensors")
        return run(find_and_store, "old", lora_paths=["a=adapter"], lora_backend="torch_native")

    Path("adapter").mkdir()
    config = {"peft_type": "LORA", "r": 8, "lora_alpha": 8, "target_modules": ["v_proj"]}
    Path("adapter/adapter_config.json").write_text(json.dumps(config))
    assert [serve_with(value) for value in (1.0, 2.0, 1.0)] == [[], [], ["a"]]


def test_without_its_plugin_it_does_not_start(run, monkeypatch):
    monkeypatch.setenv("SGLANG_PLUGINS", "other")
    with pytest.raises((kvrack.ConfigError, ValueError), match="SGLANG_PLUGINS is set, add kvrack"):
        run(find_and_store, "old")
