"""The hashes of tensors. They need torch, but no engine."""

import pytest
import torch

from kvrack import _hashing


def checksum(tensor):
    with _hashing.threads() as pool:
        return _hashing.start_checksum(tensor, pool)()


def noise(length):
    return torch.randint(256, [length], dtype=torch.uint8, generator=torch.manual_seed(length))


@pytest.mark.parametrize("length", [1, 7, 8192, 8193, (16 << 20) + 8192 + 2])
@pytest.mark.parametrize("offset", [0, 1])
def test_the_code_for_gpus_gives_the_hosts_sums_when_run_on_the_host(length, offset):
    data = noise(length + offset)[offset:]
    assert _hashing._device_row_sums(data)() == _hashing._row_sums(data)


@pytest.mark.parametrize("hash_", [checksum, _hashing.content_hash])
def test_each_byte_the_shape_and_the_type_count(hash_):
    data = noise((16 << 20) + 1024)
    variants = [data, data.view(2, -1), data.view(2, -1).T, data.view(torch.bfloat16)]
    variants += [data.view(torch.float16), data[:0], data[0]]
    for at in (0, 8191, 16 << 20, -1):
        variants.append(data.clone())
        variants[-1][at] ^= 128
    variants.append(data.roll(8192))
    assert len(set(map(hash_, variants))) == len(variants)
    assert hash_(torch.nn.Parameter(data.clone(), requires_grad=False)) == hash_(data)
    with pytest.raises(_hashing.UnreadableError):
        hash_(torch.empty(4, device="meta"))
    freed = torch.empty(4)
    freed.untyped_storage().resize_(0)
    with pytest.raises(_hashing.UnreadableError):
        hash_(freed)
