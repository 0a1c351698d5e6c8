"""Paged transfer, against NumPy's and torch's own indexing."""

import itertools

import numpy as np
import pytest
from rig import cached, refused

import kvrack

TOKENS = list(range(13))
# Blocks of two tokens: three chunks of two blocks, and a partial block.
SOURCE, DESTINATION = [5, 0, 7, 2, 3, 6, 1], [1, 2, 6, 4, 0, 7, 3]
SHAPE = (8, 2, 3, 6)
SIZE = 4096

# Each cuts tensors out of SIZE numbers, and says which axis has the blocks.
LAYOUTS = {
    "one array": lambda flat: ([flat[:288].reshape(SHAPE)], 0),
    "layers apart": lambda flat: (list(flat[:864].reshape(3, *SHAPE)), 0),
    "layers in reverse": lambda flat: (list(flat[:864].reshape(3, *SHAPE))[::-1], 0),
    "layers within blocks": lambda flat: (list(flat[:864].reshape(8, 3, 2, 18).swapaxes(0, 1)), 0),
    "layers within heads": lambda flat: (list(flat[:864].reshape(8, 2, 3, 18).swapaxes(0, 2)), 2),
    "keys and values apart": lambda flat: (list(flat[:1728].reshape(3, 2, *SHAPE)), 1),
    "padded pages": lambda flat: (list(flat[7:1207].reshape(3, 8, 50)[..., :37]), 0),
    "padded everywhere": lambda flat: (list(flat.reshape(2, 8, 4, 8, 8)[:, :, :2, :3, :5]), 0),
    "transposed": lambda flat: (list(flat[:864].reshape(3, *SHAPE).swapaxes(2, 4)), 0),
    "blocks innermost": lambda flat: ([flat[:40].reshape(5, 8)], 1),
    "axes of one": lambda flat: (list(flat[:96].reshape(2, 1, 8, 1, 6)), 1),
}


def paged_cache(store, tensors, block_axis=0, model="m"):
    pages = kvrack.Pages(tensors, block_tokens=2, block_axis=block_axis)
    return store.cache(model, chunk_tokens=4, pages=pages)


def noise():
    return np.random.default_rng(0).integers(1, 2**15, SIZE, dtype=np.int16)


@pytest.mark.parametrize("library", ["numpy", "torch"])
def test_each_layout_moves_its_blocks_and_no_other_byte(store, library):
    def view(flat):
        if library == "numpy":
            return flat
        torch = pytest.importorskip("torch")
        return torch.from_numpy(flat).view(torch.bfloat16)

    for name, cut in LAYOUTS.items():
        source, loaded, expected = noise(), np.zeros(SIZE, np.int16), np.zeros(SIZE, np.int16)
        (originals, axis), (copies, _) = cut(source), cut(expected)
        for original, copy in zip(originals, copies, strict=True):
            copy.swapaxes(0, axis)[DESTINATION[:6]] = original.swapaxes(0, axis)[SOURCE[:6]]

        assert paged_cache(store, *cut(view(source)), name).put_blocks(TOKENS, SOURCE) == 3
        with paged_cache(store, *cut(view(loaded)), name).lookup(TOKENS) as hit:
            assert hit.read_blocks(DESTINATION) == 3
        assert (loaded == expected).all(), name


def test_a_load_can_start_after_what_the_engine_has(store):
    source, loaded = noise().reshape(8, -1), np.zeros((8, SIZE // 8), np.int16)
    source.flags.writeable = False
    paged_cache(store, source).put_blocks(TOKENS, np.array(SOURCE), wait=False)
    with paged_cache(store, loaded).lookup(TOKENS) as hit:
        assert hit.read_blocks(DESTINATION, start=9) == 0
        assert hit.read_blocks(DESTINATION, start=1) == 2
    assert (loaded[DESTINATION[2:6]] == source[SOURCE[2:6]]).all()
    assert not loaded[DESTINATION[:2]].any()


def test_another_layout_of_the_same_size_misses(store):
    def zeros(*shape, dtype=np.int16):
        return np.zeros(shape, dtype)

    caches = [
        paged_cache(store, zeros(8, 4, 4)),
        paged_cache(store, zeros(8, 4, 4, dtype=np.float16)),
        paged_cache(store, zeros(8, 4, 4, dtype=">i2")),
        paged_cache(store, zeros(8, 4, 4).swapaxes(1, 2)),
        paged_cache(store, zeros(4, 8, 4).swapaxes(0, 1)),
        paged_cache(store, zeros(4, 8, 4), block_axis=1),
        paged_cache(store, zeros(8, 2, 8)),
        paged_cache(store, [zeros(8, 2, 4), zeros(8, 2, 4)]),
        store.cache("m", chunk_tokens=4, pages=kvrack.Pages(zeros(8, 4, 4), block_tokens=4)),
    ]
    for cache in caches:
        assert cached(cache, TOKENS) == 0
        assert cache.put_blocks(TOKENS, SOURCE) == 3
    assert cached(store.cache("m", chunk_tokens=4), TOKENS) == 0


def test_padding_interleaving_and_the_number_of_blocks_are_not_in_the_identity(store):
    source = noise()[:240].reshape(3, 8, 10)
    paged_cache(store, list(source)).put_blocks(TOKENS, SOURCE)
    loaded = np.zeros((20, 3, 16), np.int16).swapaxes(0, 1)[..., :10]
    assert paged_cache(store, list(loaded)).lookup(TOKENS).read_blocks(SOURCE) == 3
    assert (loaded[:, SOURCE[:6]] == source[:, SOURCE[:6]]).all()


def test_wrong_block_ids_are_refused_before_any_block_moves(store):
    paged_cache(store, np.ones((8, 4))).put_blocks(TOKENS, SOURCE)
    memory = np.zeros((8, 4))
    cache = paged_cache(store, memory)
    hit = cache.lookup(TOKENS)
    for (block_ids, message), call in itertools.product(
        [
            ([0, 1, 2, 3, 4, 8], "block id 8, at index 5, is past the end"),
            ([0, 1, 2, 3, 4, -1], r"block_ids\[5\] is -1"),
            ([0, 1, 2, 3, 4], "5 block ids were given, and 3 chunks take 6"),
        ],
        [hit.read_blocks, lambda block_ids: cache.put_blocks(TOKENS, block_ids)],
    ):
        with refused(message):
            call(block_ids)
    with refused("block id 0 is named twice"):
        hit.read_blocks([0, 1, 2, 3, 4, 0])
    with refused(r"chunks\[0\] has 1 bytes"):
        cache.put(TOKENS, [b"x"] * 3)
    memory.flags.writeable = False
    with refused("tensor 0 is read-only"):
        hit.read_blocks(SOURCE)
    assert not memory.any()


def test_tensors_that_are_no_pages_are_refused(cache, store):
    one, layers = np.zeros((8, 4)), list(np.zeros((8, 4, 4)).swapaxes(0, 1))
    for tensors, message in [
        ([], "no tensor"),
        ([one, None], "tensor 1 is of type NoneType"),
        (bytearray(8), "no dtype"),
        ([one, np.zeros((8, 5))], r"tensor 1 has shape \[8, 5\]"),
        ([one, np.zeros((8, 4), np.int64)], "tensor 1 is int64"),
        ([one, one], "overlap"),
        ([layers[0], layers[1], layers[3]], "evenly spaced"),
        (np.broadcast_to(one[0], (8, 4)), "overlap"),
        (one[::-1], "reversed"),
        (one[:0], "empty"),
    ]:
        with refused(message):
            kvrack.Pages(tensors, block_tokens=2)
    with refused("block_axis is 2"):
        kvrack.Pages(one, block_tokens=2, block_axis=2)
    with refused("block_tokens is 0"):
        kvrack.Pages(one, block_tokens=0)
    with refused("multiple of block_tokens"):
        store.cache("m", pages=kvrack.Pages(one, block_tokens=3))
    with refused("no pages"):
        cache.put_blocks(TOKENS, SOURCE)


def test_torch_tensors_serve_as_tokens_and_buffers(cache):
    torch = pytest.importorskip("torch")
    chunks = torch.arange(30, dtype=torch.bfloat16).reshape(3, 10)
    loaded = torch.zeros_like(chunks)
    cache.put(torch.tensor(TOKENS), chunks)
    assert cache.lookup(TOKENS).read_into(loaded) == 3
    assert torch.equal(loaded, chunks)
    with refused("strided"):
        cache.lookup(TOKENS).read_into(torch.zeros(3, 1).expand(3, 5))
    with refused("must be integers"):
        cache.lookup(torch.ones(4))


def test_a_tensor_is_followed_when_it_moves_and_refused_when_it_is_not_in_host_memory(store):
    torch = pytest.importorskip("torch")
    tensor = torch.ones(8, 4)
    cache = paged_cache(store, tensor)
    cache.put_blocks(TOKENS, SOURCE)
    hit = cache.lookup(TOKENS)
    tensor.share_memory_().zero_()
    assert hit.read_blocks(SOURCE) == 3
    assert tensor.sum() == 24
    tensor.set_(torch.ones(8, 5))
    with refused("have changed"):
        hit.read_blocks(SOURCE)
    tensor.untyped_storage().resize_(0)
    with refused("freed"):
        hit.read_blocks(SOURCE)
    with refused("it is on meta, and only tensors in host memory"):
        paged_cache(store, torch.ones(8, 4, device="meta"))
    with refused("tensor 0"):
        paged_cache(store, torch.ones(8, 4).to_sparse())
