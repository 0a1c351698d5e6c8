"""`kvrack.elastic` in host memory, and on the stand-in CUDA driver."""

import subprocess
import sys
import threading
from pathlib import Path

import numpy as np
import pytest
from rig import PATIENCE, TOKENS, refused, run_script, until
from test_cuda import run  # noqa: F401

import kvrack
from kvrack import elastic

PAGE = 2 << 20
BLOCK = PAGE // 8


def torch():
    return pytest.importorskip("torch")


VIEWS = {
    "numpy by buffer": lambda source: np.frombuffer(source, np.uint8),
    "numpy by DLPack": np.from_dlpack,
    "torch by buffer": lambda source: torch().frombuffer(source, dtype=torch().uint8),
    "torch by DLPack": lambda source: torch().from_dlpack(source),
    "torch by an unversioned capsule": lambda source: torch().from_dlpack(source.__dlpack__()),
}


@pytest.fixture(params=VIEWS)
def view(request):
    return VIEWS[request.param]


@pytest.fixture
def budget():
    return elastic.Budget(8)


def make_model(budget, **options):
    return elastic.Model(budget, layers=2, blocks=64, block_size=BLOCK, map_ahead=0, **options)


def paged(store, model):
    layers = [np.frombuffer(layer, np.uint16).reshape(64, 2, -1) for layer in model.layers]
    return layers, store.cache("m", chunk_tokens=4, pages=kvrack.Pages(layers, block_tokens=2))


def test_a_tensor_is_the_regions_own_memory_and_keeps_it(budget, view):
    region = elastic.Region(budget, 2 * PAGE - 1)
    region.map(PAGE)
    tensor = view(region)
    tensor[-1] = 7
    assert (len(tensor), memoryview(region)[-1], region.mapped_pages) == (2 * PAGE, 7, 1)
    del region
    assert (tensor[-1], budget.used) == (7, 1)
    del tensor
    assert budget.used == 0


def test_a_tensor_of_a_lease_keeps_its_pages_mapped(budget, view):
    region = elastic.Region(budget, 2 * PAGE)
    with refused("map them first"):
        region.lease()
    region.map()
    tensor = view(region.lease(PAGE + 1, PAGE + 3))
    tensor[:] = 9
    assert bytes(memoryview(region)[PAGE : PAGE + 4]) == b"\0\x09\x09\0"
    region.unmap(0, PAGE)
    with refused("leased"):
        region.unmap()
    del tensor
    region.unmap()
    assert budget.used == 0


def test_a_capsule_that_nobody_takes_holds_nothing_and_no_copy_is_offered(budget):
    region = elastic.Region(budget, PAGE)
    region.map()
    region.lease().__dlpack__()
    region.lease().__dlpack__(max_version=(1, 0), stream=None, dl_device=(1, 0), copy=False)
    region.unmap()
    for options in {"copy": True}, {"dl_device": (2, 0)}:
        with pytest.raises(BufferError):
            region.__dlpack__(**options)


def test_an_unmapped_page_of_the_host_reads_as_zeros(budget):
    region = elastic.Region(budget, PAGE)
    array = np.from_dlpack(region)
    region.map()
    array[:] = 1
    region.unmap()
    assert not array.any()


def test_mistakes_are_errors_that_leave_the_books_balanced(budget):
    model = make_model(budget)
    with pytest.raises(kvrack.ClosedError, match="asleep"):
        model.allocate(1)
    model.wake()
    with pytest.raises(kvrack.Error, match="budget"):
        model.allocate(64)
    blocks = model.allocate(9)
    assert budget.used == model.mapped_pages == 4
    model.free(blocks)
    for mistake in (
        lambda: model.free(blocks),
        lambda: model.allocate(-1),
        lambda: model.sleep(timeout=float("nan")),
        lambda: elastic.Region(budget, 0),
        lambda: elastic.Region(budget, PAGE).map(0, PAGE + 1),
        lambda: elastic.Budget(1, page_size=3),
        lambda: elastic.Budget(1, device="cuda"),
    ):
        with pytest.raises(kvrack.InputError):
            mistake()
    model.trim()
    assert budget.used == 2


def test_models_wake_together_or_not_at_all(budget):
    ranks = [make_model(budget, weights_size=3 * PAGE) for _ in range(2)]
    with pytest.raises(kvrack.Error, match="budget"):
        elastic.wake(ranks)
    assert (budget.used, ranks[0].is_awake) == (0, False)
    budget.limit = 10
    elastic.wake(ranks)
    assert (budget.used, ranks[0].is_awake, ranks[1].is_awake) == (10, True, True)


def test_sleep_waits_for_a_lease_without_the_gil(budget):
    model = make_model(budget)
    model.wake()
    with model.lease(model.allocate(1)):
        with pytest.raises(kvrack.Error, match="leases"):
            model.sleep(timeout=0)
        assert model.is_awake
        sleeper = threading.Thread(target=model.sleep)
        sleeper.start()
        until(lambda: not model.is_awake)
        assert budget.used == 2
    sleeper.join()
    assert budget.used == 0


def test_a_lease_that_has_ended_cannot_be_entered_again(budget):
    model = make_model(budget)
    model.wake()
    lease = model.lease(model.allocate(1))
    with lease:
        pass
    with refused("has ended"), lease:
        pass


def test_a_woken_model_has_its_prefix_back_as_ordinary_chunks(budget, store):
    model = make_model(budget)
    layers, cache = paged(store, model)
    model.wake()
    old = model.allocate(7)[::-1]
    kv = np.random.default_rng(1).integers(1, 60000, (2, 7, 2, BLOCK // 4), dtype=np.uint16)
    for layer, values in zip(layers, kv, strict=True):
        layer[list(map(int, old))] = values
    assert model.save_and_sleep(cache, [(TOKENS, old)]) == [12]
    assert budget.used == 0

    model.wake()
    with refused("before a sleep"):
        model.free(old)
    restored, loaded = model.restore(cache, TOKENS), model.allocate(6)
    assert cache.lookup(TOKENS).read_blocks(loaded) == 3
    for blocks in restored, loaded:
        assert np.array_equal([layer[list(map(int, blocks))] for layer in layers], kv[:, :6])
    assert len(model.restore(cache, TOKENS, start=2)) == 2


def test_the_cache_of_other_pages_is_refused(budget, store):
    model = make_model(budget)
    with refused("not this model's layers"):
        model.restore(paged(store, make_model(budget))[1], TOKENS)


def test_a_forked_child_gets_an_error():
    run_script("""
        from kvrack import elastic
        region = elastic.Region(elastic.Budget(1), 1)
        if os.fork() == 0:
            try:
                memoryview(region)
            except kvrack.ClosedError:
                del region
                os._exit(0)
            os._exit(1)
        assert os.wait()[1] == 0
    """)


def test_a_model_on_a_device_is_lent_by_dlpack_and_keeps_its_prefix(run):  # noqa: F811
    run("""
        import ctypes
        from kvrack import elastic

        budget = elastic.Budget(4, device=DEVICE)
        model = elastic.Model(budget, layers=1, blocks=1 << 20, block_size=8)
        (layer,) = model.layers
        assert layer.__dlpack_device__() == (2, DEVICE)
        capsule, pointer = layer.__dlpack__(stream=1), ctypes.pythonapi.PyCapsule_GetPointer
        pointer.restype = ctypes.POINTER(ctypes.c_uint64)
        data, place = pointer(ctypes.py_object(capsule), b"dltensor")[:2]
        assert (data, place) == (layer.address, 2 + (DEVICE << 32))
        try:
            memoryview(layer)
            sys.exit("the CPU was given device memory")
        except BufferError:
            pass

        kv = noise(6, 4)
        array = Array(kv, data=(data, False), shape=(1 << 20, 4))
        cache = store.cache("m", chunk_tokens=4, pages=kvrack.Pages(array, block_tokens=2))
        model.wake()
        blocks = model.allocate(6)
        call("cuMemcpyHtoD_v2", data, kv.ctypes.data, kv.nbytes)
        assert model.save_and_sleep(cache, [(TOKENS, blocks)]) == [12]
        model.wake()
        assert list(map(int, model.restore(cache, TOKENS))) == list(range(6))
        array.address = data
        assert (array.numpy() == kv).all()
    """)


def test_the_example_takes_turns(home):
    command = [sys.executable, Path(__file__).parents[2] / "examples/elastic/take_turns.py"]
    output = subprocess.check_output(command, text=True, timeout=PATIENCE).splitlines()
    assert [int(line.split()[1]) for line in output[:-1]] == [0, 0, 256, 256, 512, 512]
    assert output[-1] == "both asleep: 0 pages are mapped"
