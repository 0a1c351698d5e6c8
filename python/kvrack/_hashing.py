"""Hashes of torch tensors, which cover every byte."""

import hashlib
import os
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Executor, ThreadPoolExecutor
from typing import Any

import torch

from kvrack import _native

# A row has one 32-bit word for each of these odd 64-bit keys.
_KEYS = bytes(
    byte | (at % 8 == 0) for at, byte in enumerate(hashlib.shake_128(b"kvrack").digest(2048 * 8))
)
_ROW_BYTES = len(_KEYS) // 2
# One thread's share of a tensor.
_HOST_PIECE_BYTES = 256 * _ROW_BYTES
# A piece needs up to four times this much scratch memory.
_DEVICE_PIECE_BYTES = 2048 * _ROW_BYTES
# Handing less than this to a thread takes longer than hashing it.
_INLINE_BYTES = 64 * _ROW_BYTES


class UnreadableError(Exception):
    """The value has content that cannot be hashed, as a tensor on the meta device does."""


def threads() -> Executor:
    """For `start_checksum`. They end with their `with` block, so a later fork finds none."""
    return ThreadPoolExecutor(min(8, len(os.sched_getaffinity(0))), "kvrack-hash")


def start_checksum(tensor: Any, pool: Executor) -> Callable[[], bytes]:
    """Starts a hash that runs at the speed of memory, and gives the function that waits for it.

    It is the same on the host and on a GPU. Someone who sets out to can make two tensors with the
    same checksum, so it is for the operator's weights, and `content_hash` is for what clients send.
    """
    parts = list(_parts(tensor))
    sums: list[Callable[[], bytes]] = []
    for _, data in parts:
        if len(data) and data.device.type != "cpu":
            sums.append(_device_row_sums(data))
        elif len(data) > _INLINE_BYTES:
            pieces = data.split(_HOST_PIECE_BYTES)
            sums += [pool.submit(_row_sums, piece).result for piece in pieces]
        elif len(data):
            sums.append(_ready(_row_sums(data)))
    header = repr([described for described, _ in parts]).encode()
    return lambda: hashlib.sha256(header + b"".join(wait() for wait in sums)).digest()


def content_hash(value: Any) -> bytes:
    """SHA-256 of tensors and scalars, which may be nested in lists and dictionaries."""
    if isinstance(value, torch.Tensor):
        whole = hashlib.sha256(b"tensor")
        for described, data in _parts(value.contiguous()):
            whole.update(described.encode())
            whole.update(data.cpu().numpy())
        return whole.digest()
    if isinstance(value, Mapping):
        return content_hash(["mapping", *sorted(value.items(), key=lambda item: str(item[0]))])
    if isinstance(value, list | tuple):
        return hashlib.sha256(b"list" + b"".join(map(content_hash, value))).digest()
    if value is None or isinstance(value, str | bytes | int | float):
        return hashlib.sha256(b"scalar" + ascii(value).encode()).digest()
    raise UnreadableError(f"it holds a {type(value).__name__}")


def _parts(tensor: Any) -> Iterator[tuple[str, Any]]:
    """The type, shape and bytes of a tensor, or of each one that a quantized tensor is made of."""
    if hasattr(tensor, "__tensor_flatten__"):
        for name in tensor.__tensor_flatten__()[0]:
            yield from _parts(getattr(tensor, name))
        return
    plain = tensor.data if isinstance(tensor, torch.nn.Parameter) else tensor
    if type(plain) is not torch.Tensor or plain.is_meta or plain.layout != torch.strided:
        raise UnreadableError(f"it holds a {type(tensor).__name__} with no plain bytes")
    if plain.numel() and not plain.untyped_storage().nbytes():
        raise UnreadableError("it holds a tensor whose memory has been freed")
    # In the order of its memory, a transposed tensor needs no copy.
    axes = list(range(plain.dim()))
    if not plain.is_contiguous():
        axes.sort(key=lambda axis: -plain.stride(axis))
    flat = plain.detach().permute(axes).contiguous()
    data = flat.as_strided([flat.numel()], [1]).view(torch.uint8)
    yield f"{plain.dtype} {tuple(plain.shape)} {axes}", data


def _ready(value: bytes) -> Callable[[], bytes]:
    return lambda: value


def _row_sums(data: Any) -> bytes:
    return _native.row_sums(data.numpy(), _KEYS)


def _device_row_sums(data: Any) -> Callable[[], bytes]:
    """What `_row_sums` computes, queued on the tensor's device."""
    keys = torch.frombuffer(bytearray(_KEYS), dtype=torch.int64).to(data.device)
    sums = []
    for piece in data.split(_DEVICE_PIECE_BYTES):
        padding = -len(piece) % _ROW_BYTES
        if padding or piece.storage_offset() % 4:
            piece = torch.cat([piece, piece.new_zeros(padding)])
        words = piece.view(torch.int32).long().bitwise_and_(0xFFFF_FFFF)
        sums.append(words.view(-1, len(keys)).mul_(keys).sum(1))
    return lambda: bytes(torch.cat(sums).cpu().numpy().tobytes())
