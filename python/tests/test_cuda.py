"""Arrays on a CUDA device. Each test is a process of its own, on the stand-in driver."""

import os
import subprocess
import textwrap
from pathlib import Path

import pytest
from rig import RAM, run_script

HERE = Path(__file__).parent
# Built before any test changes the home folder.
DRIVER = subprocess.check_output([HERE.parents[1] / "tests/cuda/build"], text=True).strip()
KINDS = pytest.mark.parametrize("kind", ["Array", "Tensor"])
PRELUDE = """
import threading, types
import numpy as np
from rig import refused, until
from stand_in import *

store, stream = start(), Stream()
noise = lambda *shape: np.random.default_rng(1).integers(1, 60000, shape, dtype=np.uint16)

def paged(layers, **options):
    pages = kvrack.Pages(layers, block_tokens=2, block_axis=1, **options)
    return store.cache(model="m", chunk_tokens=4, pages=pages)

def behind(gate, transfer):
    '''Opens the gate once the transfer has asked for its wait.'''
    before = calls("waits for other threads")
    def opener():
        until(lambda: calls("waits for other threads") > before)
        gate.set()
    threading.Thread(target=opener).start()
    result = transfer()
    assert gate.is_set(), "the transfer has not waited"
    return result
"""


@pytest.fixture
def run(target, monkeypatch):
    monkeypatch.setenv("LD_LIBRARY_PATH", DRIVER, prepend=os.pathsep)
    monkeypatch.setenv("PYTHONPATH", str(HERE), prepend=os.pathsep)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    return lambda body: run_script(PRELUDE + textwrap.dedent(body), target(RAM))


@KINDS
def test_pages_on_a_device_and_on_the_host_share_their_chunks(run, kind):
    run(f"""
        layers = noise(3, 2, 9, 2, 5)
        assert paged([{kind}(layer, stream) for layer in layers]).put_blocks(TOKENS, range(6)) == 3
        table, expected = [8, 1, 3, 4, 7, 0], np.zeros_like(layers)
        expected[:, :, table] = layers[:, :, :6]
        host = np.zeros_like(layers)
        device = [{kind}(layer, stream) for layer in host]
        for target in list(host), device:
            assert paged(target).lookup(TOKENS).read_blocks(table) == 3
        assert (host == expected).all() and ([it.numpy() for it in device] == expected).all()
    """)


@KINDS
def test_transfers_follow_the_stream_of_the_array(run, kind):
    run(f"""
        pages = {kind}(np.zeros((1, 6, 8), np.uint8), stream)
        cache = paged(pages)
        assert behind(stream.fill_later(pages, 7), lambda: cache.put_blocks(TOKENS, range(6))) == 3
        hit = cache.lookup(TOKENS)
        assert behind(stream.fill_later(pages, 9), lambda: hit.read_blocks(range(6))) == 3
        stream.synchronize()
        assert (pages.numpy() == 7).all()

        ignore_event_waits()
        gate = stream.fill_later(pages, 9)
        hit.read_blocks(range(6))
        gate.set()
        stream.synchronize()
        assert (pages.numpy() == 9).all()
    """)


def test_chunks_are_put_from_and_read_into_a_device(run):
    run("""
        cache = store.cache(model="m", chunk_tokens=4)
        sources = [Array(np.frombuffer(chunk, np.uint8), stream) for chunk in CHUNKS]
        assert behind(stream.fill_later(sources[0], 7), lambda: cache.put(TOKENS, sources)) == 3
        targets = [Array(np.zeros(100, np.uint8)) for _ in range(4)]
        assert cache.lookup(TOKENS).read_into(targets) == 3
        assert [it.numpy().tobytes() for it in targets] == [b"\\7" * 100, *CHUNKS[1:], bytes(100)]
    """)


def test_the_threshold_decides_between_the_kernel_and_the_copy_engine(run):
    run("""
        pages = Array(noise(2, 9, 64))
        paged(pages).put_blocks(TOKENS, range(6))
        table = [8, 6, 4, 2, 0, 7]
        load = lambda **options: paged(pages, **options).lookup(TOKENS).read_blocks(table)
        # No kernel reaches the pool before it is pinned.
        until(lambda: load() == 3 and calls("cuLaunchKernel"))
        for threshold, launches in (128, 0), (129, 3):
            before = calls("cuLaunchKernel")
            assert load(kernel_threshold=threshold) == 3
            assert calls("cuLaunchKernel") - before == launches
    """)


def test_an_engines_worker_follows_the_stream_that_is_current_at_each_step(run):
    run("""
        from kvrack import _native
        group = types.SimpleNamespace(
            kind="full", block_tokens=4, window_tokens=0,
            is_context_sharded=False, replicas=1,
        )
        geometry = _native.Geometry([group], (1, 1), (1, 1), 4, 0)
        layer = Tensor(np.zeros((4, 1, 4, 8), np.uint8), Stream())
        worker = _native.Worker(store, geometry, 0, [[layer]], 4, 1)
        torch.cuda.current_stream = lambda device: stream
        scheduler = _native.Scheduler(store, geometry, "m", {})
        prompt = types.SimpleNamespace(
            tokens=TOKENS[:5], salt=b"", adapter="", inputs=[], load=True, store=True
        )

        def step():
            worker.computed()
            worker.settle(60_000)
            return [complete for _, complete, _ in worker.poll(0)]

        scheduler.arrive("a", prompt)
        scheduler.save("a", 5, [[2, 3]])
        worker.begin(scheduler.take_plan())
        assert behind(stream.fill_later(layer, 7), step) == [True]

        scheduler.arrive("b", prompt)
        until(lambda: scheduler.matched("b", 0) == 4)
        scheduler.allocated("b", 4, [[1]])
        load = lambda: worker.begin(scheduler.take_plan()) or step()
        assert behind(stream.fill_later(layer, 9), load) == [True]
        assert (layer.numpy().reshape(4, -1).T == [9, 7, 9, 9]).all()
    """)


def test_a_worker_is_exact_on_layers_with_unmapped_gaps_and_pins_before_it_serves(run, monkeypatch):
    """The ranges are mapped as the proof maps them on a GPU, which is as vLLM does from 0.35."""
    monkeypatch.setenv("PYTHONPATH", str(HERE.parents[1] / "scripts"), prepend=os.pathsep)
    monkeypatch.setenv("KVRACK_TEST_DEVICE", "0")
    run("""
        import contextlib
        sys.modules["gpu_proof.machine"] = types.SimpleNamespace(Machine=None)
        from gpu_proof.driver import Driver, map_with_gaps
        from gpu_proof.engine import Engine, new_prompt

        machine = types.SimpleNamespace(named_stream=contextlib.nullcontext)
        assert Driver().facts()["`CanUseHostPointerForRegisteredMem`"] == "1"
        # The last block of each layer ends where its mapping does.
        pages = noise(3, 64, 2, 16, 512)
        for threshold, way in (0, "cuMemcpyBatchAsync"), (sys.maxsize, "cuLaunchKernel"):
            ranges = map_with_gaps(Driver(), 3, pages[0].nbytes)
            assert ranges[1].address - ranges[0].address == 2 * pages[0].nbytes
            layers = [Tensor(page, stream, at.address) for page, at in zip(pages, ranges)]
            engine = Engine(machine, store, layers, 2, kernel_threshold=threshold)
            counts = lambda: [calls(it) for it in (way, "pageable copies", "cuMemHostRegister_v2")]
            before, tokens = counts(), new_prompt(4)
            engine.save(tokens, [62, 63, 9, 1])
            engine.load(tokens, [2, 30, 63, 62])
            assert counts() == [before[0] + 4, *before[1:]] and not engine.failures
            expected = pages.copy()
            expected[:, [2, 30, 63, 62]] = pages[:, [62, 63, 9, 1]]
            assert ([layer.numpy() for layer in layers] == expected).all()
        assert 0 < longest_registration() <= 8 << 20
    """)


def test_a_fault_on_the_device_is_logged_though_its_job_cannot_be_reported(run, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(HERE.parents[1] / "scripts"), prepend=os.pathsep)
    run("""
        import contextlib, logging, stand_in
        sys.modules["gpu_proof.machine"] = types.SimpleNamespace(Machine=None)
        from gpu_proof.engine import Engine, new_prompt

        logged = []
        handler = logging.Handler()
        handler.emit = lambda record: logged.append(record.getMessage())
        logging.getLogger("kvrack").addHandler(handler)
        machine = types.SimpleNamespace(named_stream=contextlib.nullcontext)
        engine = Engine(machine, store, [Tensor(noise(4, 1, 1, 8), stream)], 1)
        engine.plan_save(new_prompt(1), [1])
        stand_in._driver.standInPause(1)
        engine.step()
        until(lambda: calls("cuLaunchKernel"))
        stand_in._driver.standInFault(DEVICE, 700)
        until(lambda: any("CUDA_ERROR_ILLEGAL_ADDRESS" in line for line in logged))
        assert engine.worker.poll(0) == []
    """)


def test_mistakes_are_refused_with_the_fix(run):
    run("""
        block = noise(1, 6, 4)
        cache, pages = store.cache(model="m", chunk_tokens=4), Array(block)
        for changes, message in [
            ({"mask": pages}, "has a mask"),
            ({"typestr": "|O"}, "array of numbers"),
            ({"shape": None}, "has no shape"),
            ({"strides": (2,)}, "describes no array"),
            ({"shape": (2**40, 2**40, 4)}, "describes no array"),
        ]:
            with refused(message):
                paged(Array(block, **changes))
        with refused("tensor 1 is on the host, and tensor 0 on cuda:1"):
            paged([pages, block])
        with refused("tokens is on a GPU"):
            cache.lookup(Array(noise(8)))
        with refused("buffer 1 is on the host"):
            cache.put(TOKENS, [pages, block, block])
        with refused("1 buffers were given for 3"):
            cache.put(TOKENS, [pages])
        with refused("has 2 bytes, and the first has 48"):
            cache.put(TOKENS, [pages, pages, Array(noise(1))])
        with refused("strided"):
            cache.put(TOKENS[:4], [Array(block, strides=(48, 2, 12))])
        assert cache.put(TOKENS, [pages] * 3) == 3
        for buffers, message in [
            ([pages, pages], "overlap"),
            ([Array(block, data=(pages.address, True))], "read-only"),
            ([Array(noise(1))], "has 48 bytes"),
        ]:
            with refused(message):
                cache.lookup(TOKENS).read_into(buffers)
        too_long = Array(block, shape=(1, 6, 400))
        pages.device = 0
        for lying in too_long, pages:
            with refused("device"):
                paged(lying).put_blocks(TOKENS, range(6))
    """)


def test_with_no_device_a_transfer_raises_and_the_store_lives_on(home, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    script = """
        import pytest
        class Array:
            __cuda_array_interface__ = {"shape": (4,), "typestr": "|u1", "data": (4096, False)}
            __dlpack_device__ = lambda self: (2, 0)
        cache = start().cache(model="m", chunk_tokens=4)
        with pytest.raises(kvrack.Error, match="CUDA device 0"):
            cache.put(TOKENS[:4], [Array()])
        assert cache.put(TOKENS, CHUNKS) == 3
    """
    run_script(script, ("open", {"tiers": [RAM]}))
