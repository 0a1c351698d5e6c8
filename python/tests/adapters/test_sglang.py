"""The backend for SGLang, from SGLang's own factory and on its own host pools."""

import contextlib
import json
from types import SimpleNamespace

import pytest
import torch
from rig import DISK, PATIENCE, RAM, until

import kvrack

KEYS = [f"{number:064x}" for number in range(8)]
LAYOUTS = ["layer_first", "page_first", "page_first_direct", "page_head"]
POOLS = [("mha_pool", {"layout": layout}) for layout in LAYOUTS]
POOLS += [("mla_pool", {"layout": layout}) for layout in LAYOUTS[:3]]
OTHER_POOLS = [("mha_pool", {"v_width": 8}), ("mxfp8_pool", {})]
OTHER_POOLS += [("qsa_pool", {"layout": layout}) for layout in LAYOUTS[:3]]
OTHER_POOLS += [("mamba_pool", {"has_side_state": has}) for has in (False, True)]


@pytest.fixture(scope="module")
def sglang(offline):
    """Imported late, since importing SGLang reads the environment."""
    import hicache

    return hicache


@pytest.fixture
def server(serve):
    return serve(RAM)


@pytest.fixture
def attach(sglang, server, home):
    """Gives a backend for a pool, and for further pools by name."""
    sglang.publish(home / "model")
    with contextlib.ExitStack() as running:

        def attach(pool, more=None, settings=None, **config):
            backend = sglang.backend(settings or {"socket": str(server.socket)}, pool, **config)
            running.callback(backend.close)
            backend.register_mem_pool_host(pool)
            for name, each in (more or {}).items():
                backend.register_mem_host_pool_v2(each, name)
            return backend

        yield attach


def with_pages(before, changes):
    return [changes.get(at, page) for at, page in enumerate(before)]


@pytest.mark.parametrize(("kind", "options"), POOLS + OTHER_POOLS, ids=str)
def test_pages_come_back_from_disk_and_no_other_is_touched(sglang, attach, serve, kind, options):
    source, target = (sglang.scramble(getattr(sglang, kind)(**options)) for _ in range(2))
    server = serve(DISK)
    assert attach(source).batch_set_v1(KEYS[:3], sglang.indices(source, 5, 0, 16)) == [True] * 3
    with kvrack.connect(server.socket) as store:
        store.flush()
    serve(DISK)

    reader, stored, before = attach(target), sglang.pages(source), sglang.pages(target)
    assert reader.batch_exists(KEYS) == 3
    assert (reader.exists(KEYS[2]), reader.exists(KEYS[3])) == (True, False)
    loaded = reader.batch_get_v1(KEYS[:4], sglang.indices(target, 16, 2, 1, 7))
    assert loaded == [True, True, True, False]
    assert sglang.pages(target) == with_pages(before, {16: stored[5], 2: stored[0], 1: stored[16]})


@pytest.mark.parametrize(("kind", "options"), POOLS, ids=str)
def test_flat_pages_and_pages_in_place_are_the_same_chunks(sglang, attach, kind, options):
    pool = sglang.scramble(getattr(sglang, kind)(**options))
    backend, before = attach(pool), sglang.pages(pool)
    assert backend.set(KEYS[0], pool.get_data_page(3 * sglang.PAGE))
    assert backend.batch_get_v1(KEYS[:1], sglang.indices(pool, 4)) == [True]
    assert backend.batch_set_v1(KEYS[1:2], sglang.indices(pool, 5)) == [True]
    page, missing = backend.batch_get(KEYS[1:3], [pool.get_dummy_flat_data_page() for _ in "ab"])
    pool.set_from_flat_data_page(6 * sglang.PAGE, page)
    pool.set_from_flat_data_page(7 * sglang.PAGE, backend.get(KEYS[0]))
    assert missing is None
    assert sglang.pages(pool) == with_pages(before, {4: before[3], 6: before[5], 7: before[3]})


@pytest.mark.parametrize("interface_v1", [0, 1])
def test_the_cache_controller_backs_pages_up_and_fetches_them(sglang, server, home, interface_v1):
    sglang.publish(home / "model")
    pool = sglang.scramble(sglang.mha_pool())
    settings = {"socket": str(server.socket), "interface_v1": interface_v1}
    controller, before = sglang.controller(settings, pool), sglang.pages(pool)
    try:
        controller.write_storage(sglang.indices(pool, 1, 2), [0] * 2 * sglang.PAGE, KEYS[:2])
        assert controller.ack_backup_queue.get(timeout=PATIENCE).completed_tokens == 2 * sglang.PAGE
        fetch = SimpleNamespace(request_id="r", is_terminated=lambda: False)
        assert controller.page_get_func(fetch, KEYS[:3], sglang.indices(pool, 6, 5, 4)) == 2
        with kvrack.connect(server.socket) as store:
            assert store.status()["loaded_tokens"] == 2 * sglang.PAGE
            # SGLang has given the backend this name with a dtype appended.
            store.clear(model="m")
        assert not controller.storage_backend.exists(KEYS[0])
    finally:
        controller.detach_storage_backend()
    assert sglang.pages(pool) == with_pages(before, {6: before[1], 5: before[2]})


def test_engines_that_differ_share_no_page(sglang, attach, server, home):
    def is_new(pool=None, **options):
        pool = pool or sglang.mha_pool()
        backend = attach(pool, **options)
        was_there = backend.exists(KEYS[0])
        assert backend.batch_set_v1(KEYS[:1], sglang.indices(pool, 0)) == [True]
        return not was_there

    assert all(is_new(sglang.mha_pool(layout)) for layout in LAYOUTS)
    assert not is_new(dp_rank=1)
    assert is_new(sglang.mha_pool(dtype=torch.float16))
    assert is_new(sglang.mha_pool(heads=4, width=8))
    assert is_new(model_name="n")
    assert is_new(model_name="m-dtype_float8_e4m3fn") and is_new(model_name="m-dtype_float8_e5m2")
    assert is_new(settings={"socket": str(server.socket), "revision": "2"})
    for kind in ("tp", "pp", "attn_cp"):
        assert all(is_new(**{f"{kind}_rank": rank, f"{kind}_size": 2}) for rank in (0, 1))

    sglang.publish(home / "copy")
    assert not is_new()
    sglang.publish(home / "tuned", b"weighty")
    assert is_new()
    for options in (
        {"kv_cache_dtype": "fp8_e4m3"},
        {"dtype": "float16"},
        {"json_model_override_args": '{"rms_norm_eps": 0.1}'},
    ):
        sglang.publish(home / "model", **options)
        assert is_new(), options


def test_stages_of_pipelines_that_are_cut_differently_share_no_page(sglang, attach, monkeypatch):
    """A hybrid model's pools number their layers from 0 in every stage, as this one does."""
    pool = sglang.mha_pool()

    def middle_stage(partition):
        monkeypatch.setenv("SGLANG_PP_LAYER_PARTITION", partition)
        return attach(pool, pp_rank=1, pp_size=3)

    assert middle_stage("3,3,3").batch_set_v1(KEYS[:1], sglang.indices(pool, 0)) == [True]
    assert middle_stage("3,3,3").exists(KEYS[0])
    assert not middle_stage("4,3,2").exists(KEYS[0])


def test_with_mla_the_ranks_share_kv_and_the_index_but_not_recurrent_state(sglang, attach):
    def rank(number):
        pools = {
            "kv": sglang.mla_pool(),
            "indexer": sglang.indexer_pool(),
            "mamba": sglang.mamba_pool(),
        }
        backend = attach(pools["kv"], pools, is_mla_model=True, tp_rank=number, tp_size=2)
        transfers = [
            sglang.transfer(name, KEYS[:2], sglang.indices(pool, 3, 1))
            for name, pool in pools.items()
        ]
        return backend, transfers, [sglang.scramble(pool) for pool in pools.values()]

    (first, stores, sources), (second, loads, targets) = rank(0), rank(1)
    assert all(all(each) for each in first.batch_set_v2(stores).values())
    assert second.batch_get_v2(loads) == {
        "kv": [True] * 2,
        "indexer": [True] * 2,
        "mamba": [False] * 2,
    }
    same, loads, again = rank(0)
    assert all(all(each) for each in same.batch_get_v2(loads).values())
    for source, target in [
        *zip(sources[:2], targets, strict=False),
        *zip(sources, again, strict=True),
    ]:
        pairs = enumerate(zip(sglang.pages(source), sglang.pages(target), strict=True))
        assert [at for at, (stored, loaded) in pairs if stored == loaded] == [1, 3]


def test_a_hybrid_hit_is_a_length_that_every_pool_can_serve(sglang, attach):
    pools = {
        "kv": sglang.mha_pool(),
        "swa": sglang.mha_pool(),
        "mamba": sglang.mamba_pool(),
        "draft": sglang.mha_pool(),
    }
    backend = attach(pools["kv"], pools)
    kept = {"kv": range(7), "swa": [0, 2, 3, 5, 6, 7], "mamba": [0, 2, 3, 6, 7], "draft": range(5)}
    for name, pages in kept.items():
        keys = [KEYS[page] for page in pages]
        backend.batch_set_v2([sglang.transfer(name, keys, sglang.indices(pools[name], *pages))])
    window = sglang.transfer("swa", KEYS[-2:], policy="trailing_pages")
    state = sglang.transfer("mamba", KEYS[-1:], policy="trailing_pages")

    def lengths(*transfers):
        hit = backend.batch_exists_v2(KEYS, transfers)
        assert hit.kv_hit_pages == hit.restorable_prefix_pages[-1]
        return hit.restorable_prefix_pages

    assert lengths(state) == [1, 3, 4, 7]
    assert lengths(state, window) == [1, 4, 7]
    assert lengths(state, window, sglang.transfer("draft", KEYS)) == [1, 4]
    # Of blocks of two pages, "swa" lacks the first. Of blocks of three, it has both.
    blocks = [sglang.transfer("swa", [], policy="block_groups", block_pages=n) for n in (2, 3)]
    assert backend.batch_exists_v2(KEYS, blocks[:1]).kv_hit_pages == 0
    assert lengths(blocks[1]) == [3, 6]
    assert lengths(blocks[1], state) == [3]
    unknown = SimpleNamespace(name="swa", hit_policy="every_other_page")
    with pytest.raises(kvrack.ConfigError, match="has the hit policy every_other_page"):
        lengths(unknown)
    assert backend.batch_exists_v2(["absent"], [state]).kv_hit_pages == 0


def test_a_clear_takes_one_model_and_a_lost_server_is_a_miss(sglang, attach, server, serve):
    pool = sglang.mha_pool()
    ours, theirs, page = attach(pool), attach(pool, model_name="n"), sglang.indices(pool, 0)
    assert ours.batch_set_v1(KEYS[:1], page) == theirs.batch_set_v1(KEYS[:1], page) == [True]
    ours.clear()
    assert (ours.exists(KEYS[0]), theirs.exists(KEYS[0])) == (False, True)

    server.stop()
    assert not theirs.exists(KEYS[0])
    assert theirs.batch_get_v1(KEYS[:1], page) == theirs.batch_set_v1(KEYS[:1], page) == [False]
    serve(RAM)
    until(lambda: theirs.batch_set_v1(KEYS[:1], page) == [True])


def test_bad_pages_are_refused_and_nothing_is_written(sglang, attach, caplog):
    pool = sglang.scramble(sglang.mha_pool())
    backend, before, page = attach(pool), sglang.pages(pool), sglang.indices(pool, 0)
    assert backend.batch_set_v1(KEYS[:1], page) == [True]
    for indices, message in [
        (page + pool.size, "not pages of a pool"),
        (page - sglang.PAGE, "not pages of a pool"),
        (page + 1, "not pages of a pool"),
        (page[1:], "not whole pages"),
        (sglang.indices(pool, 1, 2), "2 chunks were given for 1 keys"),
    ]:
        caplog.clear()
        assert backend.batch_get_v1(KEYS[:1], indices) == [False]
        assert message in caplog.text
    assert not backend.set(KEYS[1], torch.zeros(3))
    assert sglang.pages(pool) == before


def test_a_config_starts_one_server_for_all_ranks(sglang, attach, home):
    config = home / "own.json"
    config.write_text(json.dumps({"server": {"socket": "own.sock"}, "tiers": [RAM]}))
    pool = sglang.mha_pool()
    first, second = (attach(pool, settings={"config": str(config)}) for _ in range(2))
    assert first.batch_set_v1(KEYS[:1], sglang.indices(pool, 0)) == [True]
    assert second.exists(KEYS[0])
    first.close()
    second.close()
    until(lambda: not (home / "own.sock").exists())


def test_a_mistake_stops_the_start(sglang, attach, server, serve, home):
    def refused(message):
        return pytest.raises(kvrack.ConfigError, match=message)

    pool = sglang.mha_pool()
    for settings, message in [
        ({"sokcet": "a"}, "there is no key 'sokcet'"),
        ({"revision": 2}, "revision is 2"),
        ({"socket": "a", "config": "b"}, "not both"),
    ]:
        with refused(message):
            attach(pool, settings=settings)
    with refused("leave out tp_lcm_size"):
        attach(pool, tp_lcm_size=2)
    with refused("leave out --hicache-storage-key-scheme"):
        attach(pool, unified_suffixes=["a"])
    with refused('has no flat pages; set "interface_v1"'):
        attach(
            sglang.mha_pool(v_width=8), settings={"socket": str(server.socket), "interface_v1": 0}
        )
    with refused("its draft pool is a object"):
        attach(pool, {"draft": object()})
    subclass = sglang.mha_pool()
    subclass.__class__ = sglang.mha_mxfp8.NPUModelSlimMXFP8KDynamicVPerChannelHost
    with refused("its kv pool is a NPUModelSlim"):
        attach(subclass)
    serve({"type": "cpu", "capacity": "1MiB"})
    with refused("is 1572864 bytes, but the server's pool"):
        attach(sglang.mha_pool(heads=16, width=128))
    sglang.publish(home / "empty", weights=None)
    with refused("finds no weight files"):
        attach(pool)
