"""Hits on sliding windows and on recurrent state are exact too."""

import struct

import inside
import pytest
from engines import Failed, prompt
from rig import DISK, RAM, until

import kvrack

# Each is a little over a multiple of 768, where blocks and chunks of both models end.
TURNS = [prompt(1, 2330)[:tokens] for tokens in (800, 1560, 2330)]
LONG = {"max_model_len": 2560}


def records(home):
    """The sequence number, first block and key of each record of the disk tier."""
    [table] = home.glob("chunks/*.table")
    slots = struct.iter_unpack("<8xQQ8x32s192x", table.read_bytes()[4096:])
    return [slot for slot in slots if any(slot[2])]


def damage(home, key):
    [block] = [block for _, block, found in records(home) if found == key]
    [path] = home.glob("chunks/*.data")
    with path.open("r+b") as data:
        data.seek(4096 * block)
        data.write(b"\xff" * 4096)


@pytest.mark.newest
@pytest.mark.parametrize("model", ["window", "recurrent"])
def test_hits_are_exact_after_a_restart_over_turns_and_after_a_loss(engine, serve, home, model):
    plain = engine(None, model, **LONG)
    own = [(plain.ask(turn), plain.ask(turn)) for turn in TURNS]
    assert [answer.cached for pair in own for answer in pair] == [0, 768, 768, 1536, 1536, 2304]
    plain.close()

    server = serve(DISK)
    first = engine(server, model, **LONG)
    assert first.ask(TURNS[0]) == own[0][0]
    first.close()
    server.process.terminate()
    assert server.process.wait() == 0

    server = serve(DISK)
    cached = engine(server, model, **LONG)
    assert cached.ask(TURNS[0]) == own[0][1]
    # Each turn is computed on top of a load, and is then loaded itself.
    for turn, answers in zip(TURNS[1:], own[1:], strict=True):
        for answer in answers:
            cached.forget()
            assert cached.ask(turn) == answer

    last, (extended, repeated) = TURNS[-1], own[-1]
    for group in range(cached.count_groups()):
        cached.forget()
        control = cached.ask_with_a_group_zeroed(last, group)
        assert control.cached == repeated.cached
        assert control.logprobs != repeated.logprobs

    cached.forget()
    cold = cached.ask(last, salt="never seen", store=False)
    with kvrack.connect(server.socket) as store:
        store.flush()
        # The keys of one chunk's groups differ only in their last three bytes.
        newest = max(records(home))[2]
        keys = [key for *_, key in records(home) if key[:-3] == newest[:-3]]
        assert len(keys) == cached.count_groups() > 1
        for key in keys:
            damage(home, key)
            cached.forget()
            assert cached.ask(last, store=False).logprobs == cold.logprobs
            cached.forget()
            # Where attention alone reached further, an earlier loss has left one more state.
            assert cached.ask(last) in [(hit, extended.logprobs) for hit in (1536, 1920)]
            cached.forget()
            assert cached.ask(last) == repeated
            store.flush()


@pytest.mark.parametrize(
    ("model", "ranks"),
    [("window", {"pipeline_parallel_size": 2}), ("recurrent", {"tensor_parallel_size": 2})],
    ids=["window on pipeline ranks", "recurrent on tensor ranks"],
)
def test_requests_that_ran_together_are_exact_hits_on_two_ranks(engine, serve, model, ranks):
    cached = engine(serve(RAM), model, **ranks)
    prompts = [prompt(seed) for seed in range(3)]
    cached.ask_together(prompts)
    own = [cached.ask(asked) for asked in prompts]
    assert [answer.cached for answer in own] == [768] * 3
    cached.forget()
    assert [cached.ask(asked) for asked in prompts] == own


@pytest.mark.parametrize(
    ("model", "options"),
    [("window", {"blocks": 20, "enable_prefix_caching": False}), ("recurrent", {"blocks": 13})],
    ids=["window", "recurrent"],
)
def test_under_preemption_the_loaded_pages_and_states_are_the_computed_ones(
    engine, serve, model, options
):
    server = serve(RAM)
    cached = engine(server, model, max_model_len=1024, long_prefill_token_threshold=384, **options)
    _, counts = cached.ask_and_compare_pages([prompt(seed, 760) for seed in range(6)], tokens=24)
    assert counts["resumed"] and counts["right"] > 6, counts
    assert counts["wrong"] == 0
    cached.forget()
    with kvrack.connect(server.socket) as store:
        until(lambda: store.status()["leases"] == 0)


@pytest.mark.newest
def test_a_window_is_stored_only_where_vllm_keeps_it(engine, serve):
    for interval, window_blocks in [(0, 2), (1024, 2 + 2 + 2), (None, 18)]:
        server = serve(RAM)
        cached = engine(server, "window", prefix_cache_retention_interval=interval, **LONG)
        cached.ask(TURNS[-1])
        cached.finish_saves()
        with kvrack.connect(server.socket) as store:
            assert store.status()["tiers"][0]["chunks"] == 18 + window_blocks
        cached.close()


def generate_until(asked, stop):
    from vllm import SamplingParams

    sampling = SamplingParams(temperature=0, max_tokens=24, ignore_eos=True, stop=stop)
    [output] = inside.llm.generate({"prompt_token_ids": asked}, sampling, use_tqdm=False)
    inside.step_until_idle()
    assert output.outputs[0].finish_reason == "stop"
    return list(output.outputs[0].token_ids)


@pytest.mark.newest
@pytest.mark.only_newest
def test_the_state_of_a_reply_that_a_stop_string_ends_is_a_hit(engine, serve, models):
    """The engine's core hears of a stop string only as an abort."""
    tokenizer = {"tokenizer": str(models / "llama"), "skip_tokenizer_init": False}
    cached, question = engine(serve(RAM), "recurrent", **tokenizer), prompt(2, 384 - 6)
    steps = cached.ask(question, tokens=16, store=False).logprobs
    cached.forget()
    stop = " ".join(f"w{max(step, key=step.get)}" for step in steps[13:15])
    turn = question + cached.run(generate_until, question, stop) + prompt(9, 10)
    own = cached.ask(turn, store=False)
    assert own.cached == 384
    cached.forget()
    assert cached.ask(turn) == own


def test_pipeline_stages_that_each_lack_a_group_hit_exactly(engine, serve):
    cached = engine(serve(RAM), "windows first", pipeline_parallel_size=2)
    cached.ask(TURNS[0])
    own = cached.ask(TURNS[0])
    assert own.cached == 768
    cached.forget()
    assert cached.ask(TURNS[0]) == own


DRAFTS = {"method": "ngram", "num_speculative_tokens": 4, "prompt_lookup_min": 1}
RETAINED = {"prefix_cache_retention_interval": 768}


@pytest.mark.parametrize(
    ("model", "extra", "options"),
    [
        ("window", {"chunk_tokens": 768}, {"speculative_config": DRAFTS} | RETAINED),
        ("window", {}, {"disable_hybrid_kv_cache_manager": True}),
        ("recurrent", {}, RETAINED),
    ],
    ids=["a window shorter than a chunk, with drafts", "a window kept in full", "recurrent"],
)
def test_a_chunk_that_ends_in_generated_tokens_is_exact(engine, serve, model, extra, options):
    extra = extra | {"socket": str(serve(RAM).socket)}
    cached = engine(extra, model, **options)
    question = prompt(2, 768 - 6)
    reply = [max(step, key=step.get) for step in cached.ask(question, tokens=12).logprobs]
    own = cached.ask(question + reply)
    assert own.cached == 768
    cached.forget()
    assert cached.ask(question + reply) == own


def test_recurrent_state_that_vllm_does_not_hand_off_is_refused(engine, serve):
    with pytest.raises(Failed, match="only in the cache mode align; give --enable-prefix-caching"):
        engine(serve(RAM), "recurrent", enable_prefix_caching=False)
