"""Stores states, each under the tokens before it.

A state's size varies with its length, so a small head gives that. The rest lies in equal pieces,
and a state that has lost one is a miss until it is stored again.
"""

import array
import hashlib
import struct

import torch

from kvrack import Store, _native
from kvrack.transformers._state import State, aligned

# The lengths of the description and of the data, and the hash of the description.
_HEAD = struct.Struct("<QQ32s")
_PIECE_BYTES = 4 << 20
MOST_BYTES = 64 << 30


class StateStore:
    def __init__(
        self, store: Store, model: str, salt: str, chunk_tokens: int, fields: dict[str, str]
    ) -> None:
        self._named = _native.Named(store, model, salt, chunk_tokens, fields, False)
        self._chunk_tokens = chunk_tokens

    def names(self, tokens: list[int]) -> list[str]:
        """The name of the state at the end of each full chunk."""
        names, prefix = [], hashlib.sha256()
        for end in range(self._chunk_tokens, len(tokens) + 1, self._chunk_tokens):
            prefix.update(array.array("I", tokens[end - self._chunk_tokens : end]))
            names.append(prefix.hexdigest())
        return names

    def put(self, name: str, state: State) -> bool:
        described, size = len(state.description), len(state.data)
        if described + size > MOST_BYTES:
            return False
        head = _HEAD.pack(described, size, hashlib.sha256(state.description).digest())
        names, pieces = _pieces(name, head)
        whole = pieces.view(-1)
        whole[:size] = state.data
        whole[size : size + described].numpy().data[:] = state.description
        return self._named.put(names, list(pieces)) and self._named.put([name], [head])

    def get(self, name: str) -> State | None:
        head = bytearray(_HEAD.size)
        if not all(self._named.get([name], [head])):
            return None
        described, size, _ = _HEAD.unpack(head)
        if not 0 < described + size <= MOST_BYTES:
            return None
        names, pieces = _pieces(name, bytes(head))
        if not all(self._named.get(names, list(pieces))):
            return None
        whole = pieces.view(-1)
        return State(whole[size : size + described].numpy().tobytes(), whole[:size])


def _pieces(name: str, head: bytes) -> tuple[list[str], torch.Tensor]:
    """The head is in their names, so pieces of two different layouts are never joined."""
    described, size, _ = _HEAD.unpack(head)
    count = -(-(described + size) // _PIECE_BYTES)
    pieces = torch.zeros(count, aligned(-(-(described + size) // count)), dtype=torch.uint8)
    return [f"{name} {head.hex()} {index}" for index in range(count)], pieces
