"""After a hit, a model gives the very logits that it gives from its own cache."""

import copy
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import transformers
from rig import DISK, RAM
from tiny_models import CHUNK, KINDS, WITH_STATE, generate, logits, own_cache, prompt, tiny, warm

import kvrack
from kvrack.transformers import PrefixCache, _state_store

OTHER_PROCESS = """
import sys, torch, kvrack
sys.path.insert(0, sys.argv[1])
from kvrack.transformers import PrefixCache
from tiny_models import *
store, device, found = kvrack.connect(sys.argv[2]), sys.argv[3], {}
for kind in KINDS:
    model, ids = tiny(kind, device), prompt(37, device)
    past = PrefixCache(store, model, chunk_tokens=CHUNK).load(ids)
    found[kind] = past.hit_tokens, logits(model, ids, past)
torch.save(found, "found.pt")
"""


def cached(store, kind="full", device="cpu", **changes):
    model = tiny(kind, device, **changes)
    return model, PrefixCache(store, model, chunk_tokens=CHUNK)


def forked(ids, at, seed):
    """A prompt of the same length that shares only the first tokens."""
    return torch.cat([ids[:, :at], prompt(ids.shape[1], ids.device, seed)[:, at:]], 1)


def test_another_process_gets_the_same_logits_for_every_kind_of_cache(serve, device):
    server, ids, own = serve(RAM), prompt(37, device), {}
    with kvrack.connect(server.socket) as store:
        for kind in KINDS:
            model, cache = cached(store, kind, device)
            assert warm(cache, model, ids if kind in WITH_STATE else ids[:, :32]) == 0
            own[kind] = logits(model, ids, own_cache(model, ids, 32))
            control = logits(model, ids, own_cache(model, prompt(32, device, seed=1), 32))
            assert not torch.equal(control, own[kind]), kind
    arguments = [Path(__file__).parent, server.socket, device]
    subprocess.run([sys.executable, "-c", OTHER_PROCESS, *arguments], check=True, timeout=300)
    for kind, (hit_tokens, found) in torch.load("found.pt").items():
        assert hit_tokens == 32, kind
        assert torch.equal(found, own.pop(kind)), kind
    assert not own


@pytest.mark.parametrize("kind", KINDS)
def test_a_miss_and_a_hit_agree_with_a_run_without_kvrack(ram, kind, device):
    model, cache = cached(ram, kind, device, dtype=torch.float32)
    ids = prompt(37, device)
    plain = logits(model, ids, None)
    for hit_tokens in (0, 32):
        past = cache.load({"input_ids": ids, "attention_mask": torch.ones_like(ids)})
        assert past.hit_tokens == hit_tokens
        torch.testing.assert_close(logits(model, ids, past), plain, atol=2e-3, rtol=0)
        assert cache.save(past) == 32


@pytest.mark.parametrize("kind", KINDS)
def test_the_next_turn_hits_what_was_generated(ram, kind, device):
    model, cache = cached(ram, kind, device)
    ids = prompt(19, device)
    past = cache.load(ids)
    answered = generate(model, ids, past, tokens=14).sequences
    assert cache.save(past) == 32
    own = own_cache(model, ids, 16) if kind in WITH_STATE else own_cache(model, ids)
    generate(model, ids, own, tokens=14)
    turn = torch.cat([answered, prompt(4, device, seed=1)], 1)
    past = cache.load(turn)
    assert past.hit_tokens == 32
    assert torch.equal(logits(model, turn, past), logits(model, turn, own))


@pytest.mark.parametrize(
    ("kind", "hits"),
    [("full", [0, 16, 16]), ("only-windows", [0, 0, 16]), ("recurrent", [0, 0, 16])],
)
def test_a_shared_prefix_hits_once_its_state_has_been_kept(ram, kind, hits):
    model, cache = cached(ram, kind)
    assert [warm(cache, model, forked(prompt(45), 20, seed)) for seed in (1, 2, 3)] == hits


def test_the_last_token_is_left_to_the_model(ram):
    model, cache = cached(ram)
    warm(cache, model, prompt(32))
    assert [cache.load(prompt(length)).hit_tokens for length in (1, 8, 9, 32, 33)] == [
        0,
        0,
        8,
        24,
        32,
    ]


@pytest.mark.parametrize("kind", ["full", "recurrent"])
def test_tenants_are_apart_and_can_be_cleared(ram, kind):
    model, cache = cached(ram, kind)
    ids, salts = prompt(20), ("a", "b", "")
    assert [warm(cache, model, ids, salt=salt) for salt in salts] == [0, 0, 0]
    ram.clear(salt="a")
    assert [cache.load(ids, salt=salt).hit_tokens for salt in salts] == [0, 16, 16]
    held = ram.status()["tiers"][0]["used_bytes"]
    ram.clear(salt="b")
    assert ram.status()["tiers"][0]["used_bytes"] == held / 2 > 0
    ram.clear(model=model.config.model_type)
    assert ram.status()["tiers"][0]["used_bytes"] == 0


@pytest.mark.parametrize(
    ("kind", "part"), [("full", "keys"), ("recurrent", "keys"), ("recurrent", "state")]
)
def test_a_damaged_record_shortens_the_hit_and_is_stored_again(home, kind, part, monkeypatch):
    monkeypatch.setattr(_state_store, "_PIECE_BYTES", 1024)
    ids = prompt(37)
    with kvrack.open({"tiers": [DISK]}) as store:
        model, cache = cached(store, kind)
        warm(cache, model, ids[:, :17] if kind in WITH_STATE else ids[:, :16])
        warm(cache, model, ids if kind in WITH_STATE else ids[:, :32])
    whole = own_cache(model, ids, 16, 32)
    first, second = whole.layers
    lost = first.recurrent_states[0][0, 1, 4] if part == "state" else second.keys[0, 0, 16]
    assert flip_in_files(home / "chunks", bytes(lost.view(torch.uint8).tolist())) == 1
    with kvrack.open({"tiers": [DISK]}) as store:
        cache = PrefixCache(store, model, chunk_tokens=CHUNK)
        past = cache.load(ids)
        assert past.hit_tokens == 16
        own = whole if kind in WITH_STATE else own_cache(model, ids, 16)
        assert torch.equal(logits(model, ids, past), logits(model, ids, own))
        cache.save(past)
        assert cache.load(ids).hit_tokens == 32


def flip_in_files(folder, wanted):
    flipped = 0
    for path in filter(Path.is_file, folder.rglob("*")):
        if (at := path.read_bytes().find(wanted)) >= 0:
            with path.open("r+b") as file:
                file.seek(at)
                file.write(bytes([wanted[0] ^ 1]))
            flipped += 1
    return flipped


@pytest.mark.parametrize("kind", ["full", "recurrent"])
def test_without_the_server_everything_misses(serve, kind):
    server = serve(RAM)
    with kvrack.connect(server.socket) as store:
        model, cache = cached(store, kind)
        warm(cache, model, prompt(20))
        server.stop()
        past = cache.load(prompt(20))
        generate(model, prompt(20), past)
        assert (past.hit_tokens, cache.save(past)) == (0, 0)


def test_a_copy_and_a_cropped_cache_know_their_tokens(ram):
    model, cache = cached(ram)
    ids, other = prompt(33), forked(prompt(33), 10, seed=1)
    past = cache.load(ids)
    with torch.inference_mode():
        model(ids[:, :32], past_key_values=past)
        twin = copy.deepcopy(past)
        twin.crop(-22)
        model(other[:, 10:32], past_key_values=twin)
    assert (cache.save(twin), cache.load(ids).hit_tokens, cache.save(past)) == (32, 8, 32)
    for each, own in ((ids, past), (other, twin)):
        loaded = cache.load(each)
        assert torch.equal(loaded.layers[1].values[:, :, 8:], own.layers[1].values[:, :, 8:])


def test_assisted_generation_stores_only_the_tokens_that_it_kept(ram):
    model, cache = cached(ram, dtype=torch.float32)
    ids = prompt(6).repeat(1, 3)
    past = cache.load(ids)
    answered = generate(model, ids, past, tokens=16, prompt_lookup_num_tokens=3).sequences
    assert cache.save(past) == 32
    keys = [it.layers[1].keys for it in (cache.load(answered), own_cache(model, answered, 32))]
    torch.testing.assert_close(*keys, atol=1e-4, rtol=0)


def test_a_vision_model_serves_text_after_a_request_with_an_image(ram):
    text = tiny("recurrent", dtype=torch.float32).config.to_dict()
    vision = {"depth": 1, "hidden_size": 16, "num_heads": 2, "out_hidden_size": 32}
    vision |= {"intermediate_size": 16, "patch_size": 2, "temporal_patch_size": 1}
    config = transformers.Qwen3_5Config(text_config=text, vision_config=vision, image_token_id=127)
    model = transformers.Qwen3_5ForConditionalGeneration(config).eval()
    cache, ids = PrefixCache(ram, model, chunk_tokens=CHUNK), prompt(20)
    own = logits(model, ids, own_cache(model, ids, 16))
    warm(cache, model, ids)
    pictured = torch.cat([ids, torch.full((1, 4), 127), ids[:, :2]], 1)
    image = {
        "pixel_values": torch.rand(16, 12),
        "image_grid_thw": torch.tensor([[1, 4, 4]]),
        "mm_token_type_ids": (pictured == 127).long(),
    }
    with pytest.raises(kvrack.InputError, match="pixel_values may change the KV"):
        cache.load({"input_ids": pictured, **image})
    with pytest.raises(kvrack.InputError):
        generate(model, pictured, cache.load(pictured), **image)
    generate(model, pictured, None, **image)
    assert model.model.rope_deltas.any()
    past = cache.load({"input_ids": ids, "mm_token_type_ids": torch.zeros_like(ids)})
    assert past.hit_tokens == 16
    assert torch.equal(logits(model, ids, past), own)


def test_the_examples_of_the_manual_run(home, capsys, monkeypatch):
    """A tiny model and a tokenizer of bytes stand in for the download."""
    model, tokenizer = tiny(vocab_size=384), transformers.ByT5Tokenizer()
    tokenizer.chat_template = "{% for it in messages %}{{ it.content }}\n{% endfor %}"
    monkeypatch.setattr(transformers.AutoModelForCausalLM, "from_pretrained", lambda _: model)
    monkeypatch.setattr(transformers.AutoTokenizer, "from_pretrained", lambda _: tokenizer)
    manual = (Path(__file__).parents[3] / "docs/transformers.md").read_text()
    script = "".join(re.findall(r"^```python\n(.*?)^```", manual, re.DOTALL | re.MULTILINE))
    hits = []
    for _ in range(2):
        names = {}
        exec(script, names)
        names["store"].close()
        hits.append(int(re.search(r"(\d+) of \d+ tokens", capsys.readouterr().out)[1]))
    assert hits[0] == 0 < hits[1]
