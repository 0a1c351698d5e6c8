"""The command, against transformers. KVRACK_TEST_CHAT is its path."""

import json
import os
import random
import shutil
import subprocess

import pytest
import tokenizers
import torch
import transformers
from client import SMOLLM2, running

BINARY = os.environ["KVRACK_TEST_CHAT"]
LLAMA3_ROPE = {
    "rope_type": "llama3",
    "rope_theta": 5000.0,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}


def load(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)


@pytest.fixture(scope="module")
def smollm2():
    """Its tokenizer and its model, from the files that the command fetches."""
    folder = subprocess.check_output([BINARY, "--fetch", "--model", SMOLLM2], text=True).strip()
    return transformers.AutoTokenizer.from_pretrained(folder), load(folder)


def tiny(folder, kind, **settings):
    """Saves a random model in shards, and loads it again."""
    sizes = {"vocab_size": 300, "hidden_size": 48, "intermediate_size": 80, "head_dim": 20}
    counts = {"num_hidden_layers": 3, "num_attention_heads": 4, "num_key_value_heads": 2}
    config = transformers.AutoConfig.for_model(kind, **sizes, **counts, **settings)
    model = transformers.AutoModelForCausalLM.from_config(config)
    torch.manual_seed(0)
    # Norms too: as ones they would hide a mix-up.
    for weight in model.parameters():
        torch.nn.init.normal_(weight, mean=1.0 if weight.dim() == 1 else 0.0, std=0.15)
    model.save_pretrained(folder, max_shard_size="100KB")
    assert len(list(folder.glob("*.safetensors"))) > 1
    words = tokenizers.models.WordLevel({str(it): it for it in range(300)}, unk_token="0")
    tokenizers.Tokenizer(words).save(str(folder / "tokenizer.json"))
    return load(folder)


def answer(chat, prompt, reused, max_tokens=4):
    """The generated tokens, and the logits of each."""
    responses = list(chat.ask(prompt=prompt, max_tokens=max_tokens, logits=True))
    assert responses[-1].get("reused_tokens") == reused, responses[-1]
    steps = [it for it in responses if it["type"] == "token"]
    return [it["token"] for it in steps], torch.tensor([it["logits"] for it in steps])


def assert_matches(model, prompt, tokens, logits, within=1e-3):
    with torch.no_grad():
        expected = model(torch.tensor([prompt + tokens[:-1]]), logits_to_keep=len(tokens)).logits[0]
    torch.testing.assert_close(logits, expected, atol=within, rtol=0)


@pytest.mark.parametrize(
    ("kind", "settings", "kv", "within"),
    [
        ("qwen3", {"tie_word_embeddings": False}, "f32", 1e-4),
        ("qwen3", {"tie_word_embeddings": True}, "f16", 1e-2),
        ("llama", {"rope_parameters": LLAMA3_ROPE}, "f32", 1e-4),
        ("llama", {}, "bf16", 1e-1),
    ],
)
def test_tiny_models_match_transformers_cold_and_reused(tmp_path, kind, settings, kv, within):
    model = tiny(tmp_path / "model", kind, **settings)
    prompt = random.Random(0).choices(range(300), k=300)
    with running(BINARY, tmp_path / "model", tmp_path / "cache", "--kv", kv) as chat:
        for tokens, reused in [(prompt, 0), (prompt, 299), (prompt[:77] + prompt[:50], 77)]:
            assert_matches(model, tokens, *answer(chat, tokens, reused), within)


def test_each_line_gets_one_final_response(tmp_path):
    tiny(tmp_path / "model", "qwen3")
    requests = [
        {"id": "good", "prompt": [5, 6], "max_tokens": 2},
        {"id": "model", "prompt": [5], "model": "other"},
        {"id": "typo", "promt": [5]},
        {"id": "both", "prompt": [5], "cancel": False},
        {"prompt": [5], "cancel": "good"},
        {"id": "long", "prompt": [5], "salt": "x" * 2**24},
        {"id": "endless", "prompt": [7], "max_tokens": 30_000},
        {"cancel": "endless"},
    ]
    lines = b"\n".join([*(json.dumps(it).encode() for it in requests), b"\xff{"])
    command = [BINARY, "--json", "--model", tmp_path / "model", "--cache", tmp_path / "cache"]
    responses = map(json.loads, subprocess.check_output(command, input=lines).splitlines())
    finals = [it for it in responses if it["type"] in ("done", "error")]
    assert sorted((str(it["id"]), it.get("kind", "done")) for it in finals) == [
        *[("None", "bad_request")] * 3,
        ("both", "bad_request"),
        ("endless", "cancelled"),
        ("good", "done"),
        ("model", "unknown_model"),
        ("typo", "bad_request"),
    ]


def test_sigterm_ends_a_running_request(tmp_path):
    tiny(tmp_path / "model", "qwen3")
    with running(BINARY, tmp_path / "model", tmp_path / "cache") as chat:
        responses = chat.ask(prompt=[7], max_tokens=30_000)
        next(responses)
        chat.process.terminate()
        assert list(responses)[-1]["kind"] == "shutdown"
        assert chat.process.wait() == 0


def test_an_answer_does_not_run_ahead_of_its_reader(tmp_path):
    tiny(tmp_path / "model", "qwen3")
    # With this id a token takes far longer to read than to compute.
    name = "x" * 2**20
    with running(BINARY, tmp_path / "model", tmp_path / "cache") as chat:
        responses = chat.ask(id=name, prompt=[7], max_tokens=200)
        for _ in range(100):
            next(responses)
        chat.send(json.dumps({"cancel": name}))
        assert [it.get("kind") for it in responses][-1] == "cancelled"


@pytest.mark.parametrize("errors", [None, subprocess.STDOUT])
def test_sigterm_ends_a_service_whose_output_is_not_read(tmp_path, errors):
    tiny(tmp_path / "model", "qwen3")
    # No pipe holds a line with this id, so the write blocks after its first byte is seen.
    request = {"id": "x" * 2**22, "prompt": [7], "max_tokens": 30_000}
    with running(BINARY, tmp_path / "model", tmp_path / "cache", errors=errors) as chat:
        chat.send(json.dumps(request))
        assert chat.process.stdout.read(1) == "{"
        chat.process.terminate()
        assert chat.process.wait(timeout=60) == 1


def test_done_says_when_nothing_could_be_cached(tmp_path):
    tiny(tmp_path / "model", "qwen3")
    with running(BINARY, tmp_path / "model", tmp_path / "cache") as chat:
        assert next(chat.ask(prompt=[]))["kind"] == "bad_request"
        shutil.rmtree(tmp_path / "cache/pages")
        (tmp_path / "cache/pages").touch()
        *_, token, done = chat.ask(prompt=[7] * 50, max_tokens=1)
        assert (token["type"], done["type"], done["cached_tokens"]) == ("token", "done", 0)
        assert done["cache_error"]


def test_smollm2_matches_transformers_through_its_chat_template(tmp_path, smollm2):
    tokenizer, model = smollm2
    messages = [{"role": "user", "content": "Où est Zürich? 🙂"}]
    prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
    with running(BINARY, SMOLLM2, tmp_path) as chat:
        for reused in (0, len(prompt) - 1):
            assert_matches(model, prompt, *answer(chat, messages, reused))


def test_smollm2_reuses_2000_tokens_but_the_last_after_a_kill(tmp_path, smollm2):
    tokenizer, model = smollm2
    prompt = tokenizer.encode(" ".join(f"Shelf {it} holds {it * 7} books." for it in range(200)))
    prompt = prompt[:2000]
    with running(BINARY, SMOLLM2, tmp_path) as chat:
        tokens, cold = answer(chat, prompt, reused=0)
    with running(BINARY, SMOLLM2, tmp_path) as chat:
        again, warm = answer(chat, prompt, reused=1999)
    assert again == tokens
    torch.testing.assert_close(warm, cold, atol=1e-3, rtol=0)
    assert_matches(model, prompt, tokens, warm)


@pytest.mark.usefixtures("smollm2")
def test_smollm2_chats_in_a_terminal_and_reuses_the_first_turn(tmp_path):
    turns = "What is the capital of France? Answer in one word.\nAnd of Italy?\n"
    command = [BINARY, "--model", SMOLLM2, "--cache", tmp_path]
    done = subprocess.run(command, input=turns, capture_output=True, text=True, check=True)
    assert done.stdout.strip()
    assert (done.stderr.count("[reused "), done.stderr.count("[reused 0 ")) == (2, 1)
