"""Models with several pools, through SGLang's own assembler and hybrid cache controller."""

import contextlib

import pytest
from rig import DISK, RAM

import kvrack

V4 = "deepseek_v4_"
# Each model's host pools. Those with a star hold only a window.
MODELS = {
    "deepseek_v4": f"kv swa* {V4}c4 {V4}c4_indexer {V4}c4_state* {V4}c4_indexer_state* {V4}c128",
    "deepseek_v4_1": f"kv swa* {V4}c1 {V4}c1_indexer {V4}c2 {V4}c2_indexer",
    "ernie_5_5": f"kv swa* {V4}c128 ernie55_mla ernie55_mla_indexer",
    "deepseek_v3_2": "kv indexer",
    "minimax_m3": "kv indexer",
    "minimax_m3_nvfp4": "kv indexer",
    "gpt_oss": "kv swa*",
}
STORED, STORED_WINDOW = [5, 0, 7, 2], [6, 1]
LOADED, LOADED_WINDOW = [1, 6, 3, 0, 4], [2, 5]


@pytest.fixture(scope="module")
def stacks(offline):
    """Imported late, since importing SGLang reads the environment."""
    import hicache_stacks

    with hicache_stacks.without_a_gpu():
        yield hicache_stacks


@pytest.fixture
def start(stacks, home):
    """Gives the stack of one rank of an engine with these arguments."""
    with contextlib.ExitStack() as running:

        def start(server, model, draft=None, interface_v1=1, **arguments):
            stacks.hicache.publish(home / "model", hicache_io_backend="direct", **arguments)
            settings = {"socket": str(server.socket), "interface_v1": interface_v1}
            draft = draft and getattr(stacks, draft)()
            stack = stacks.Stack(getattr(stacks, model)(), settings, draft)
            running.callback(stack.close)
            return stack

        yield start


def assert_exact_hit(target, source, **other_sources):
    """The stored pages come back in every pool, and no other byte changes."""
    expected = target.pages()
    for name, pages in expected.items():
        stored = other_sources.get(name, source).pages()[name]
        moves = (LOADED_WINDOW, STORED_WINDOW) if target.is_window(name) else (LOADED, STORED)
        for to, origin in zip(*moves, strict=False):
            assert pages[to] != stored[origin] or not pages[to]
            pages[to] = stored[origin]
    assert target.fetch(LOADED, LOADED_WINDOW) == len(STORED)
    assert [name for name, pages in target.pages().items() if pages != expected[name]] == []


@pytest.mark.parametrize("layout", ["layer_first", "page_first", "page_first_direct"])
@pytest.mark.parametrize("model", MODELS)
def test_every_pool_comes_back_after_a_restart(start, serve, model, layout):
    server = serve(DISK)
    source = start(server, model, hicache_mem_layout=layout)
    assert {name + "*" * source.is_window(name) for name in source.pools} == {
        *MODELS[model].split()
    }
    assert {pool.layout for pool in source.pools.values()} == {layout}
    source.store(STORED, STORED_WINDOW)
    with kvrack.connect(server.socket) as store:
        store.flush()

    # Without interface_v1 the KV pool goes through flat copies.
    server = serve(DISK)
    for interface_v1 in (1, 0):
        target = start(server, model, interface_v1=interface_v1, hicache_mem_layout=layout)
        assert_exact_hit(target, source)
    with kvrack.connect(server.socket) as store:
        assert store.status()["loaded_tokens"] == 2 * len(STORED) * source.pools["kv"].page_size


@pytest.mark.parametrize("model", MODELS)
def test_a_hit_ends_where_every_pool_has_its_pages(start, serve, model):
    stack = start(serve(RAM), model, interface_v1=0)
    for name in stack.pools.keys() - {"kv", "swa"}:
        stack.cache_controller.storage_backend.clear()
        stack.store(STORED[:2], STORED_WINDOW)
        stack.store(STORED, STORED_WINDOW, without=name)
        assert stack.fetch(LOADED, LOADED_WINDOW) == 2, name

    stack.cache_controller.storage_backend.clear()
    stack.store(STORED, STORED_WINDOW)
    assert stack.fetch(LOADED, LOADED_WINDOW) == 4
    # The window that ends with the third page begins with a page that was never stored.
    assert stack.fetch(LOADED[:3], LOADED_WINDOW) == (0 if "swa" in stack.pools else 3)


def test_ranks_share_mla_pages_and_keep_their_own_heads_of_a_draft(start, serve):
    server = serve(RAM)

    def ranks():
        return [start(server, "deepseek_v3_2", "llama_draft", tp_size=2, rank=at) for at in (0, 1)]

    sources, targets = ranks(), ranks()
    sources[1].store(STORED, STORED_WINDOW)
    assert not targets[1].cache_controller.storage_backend.exists("0" * 64)
    sources[0].store(STORED, STORED_WINDOW)
    for target, source in zip(targets, sources, strict=True):
        assert_exact_hit(target, sources[0], draft=source)


def test_the_first_rank_of_each_host_stores_what_ranks_replicate(start, serve):
    server = serve(RAM)
    # These two are the ranks of the second host, whose server the first two cannot reach.
    third, fourth = (start(server, "deepseek_v4", tp_size=4, nnodes=2, rank=at) for at in (2, 3))
    fourth.store(STORED, STORED_WINDOW)
    assert fourth.fetch(LOADED, LOADED_WINDOW) == 0
    third.store(STORED, STORED_WINDOW)
    assert_exact_hit(fourth, third)


def test_encodings_of_the_same_size_share_no_page(start, serve, monkeypatch):
    server = serve(RAM)

    def hit(**arguments):
        return start(server, "deepseek_v4", **arguments).fetch(LOADED, LOADED_WINDOW)

    monkeypatch.setenv("SGLANG_DSV4_KV_LAYOUT", "v41")
    start(server, "deepseek_v4").store(STORED, STORED_WINDOW)
    assert hit() == len(STORED)
    assert hit(enable_decoder_swa_bounded_replay=True) == 0
    monkeypatch.setenv("SGLANG_DSV4_KV_LAYOUT", "v41_new")
    assert hit() == 0


def test_a_draft_whose_heads_come_first_shares_no_page_with_another(start, serve, monkeypatch):
    server = serve(RAM)
    start(server, "deepseek_v3_2", "llama_draft").store(STORED, STORED_WINDOW)
    assert start(server, "deepseek_v3_2", "llama_draft").fetch(LOADED, []) == len(STORED)
    monkeypatch.setenv("SGLANG_USE_HND_KVCACHE", "1")
    assert start(server, "deepseek_v3_2", "llama_draft").fetch(LOADED, []) == 0
