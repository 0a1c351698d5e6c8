"""One of SGLang's host pools: where its pages lie, and the namespace that they are stored in."""

import logging
from collections.abc import Sequence
from typing import Any

import torch

from kvrack import Error, InputError, Store, _native
from kvrack._engines import lack_of_room, refusal
from kvrack.sglang._engine import ENGINE, State
from kvrack.sglang._identity import rank_field

_LOGGER = logging.getLogger("kvrack")
# The pools that are served, and the attributes that arrange the bytes of a page in each.
_SHAPES = {
    "MHATokenToKVPoolHost": ("layer_num", "head_num", "head_dim"),
    "AsymmetricMHATokenToKVPoolHost": ("layer_num", "head_num", "head_dim", "v_head_dim"),
    "MLATokenToKVPoolHost": ("layer_num", "kv_lora_rank", "qk_rope_head_dim", "kv_cache_dim"),
    "DSAIndexerPoolHost": ("layer_num", "indexer_dtype"),
    "MambaPoolHost": (
        "num_mamba_layers",
        "temporal_state_shape",
        "temporal_dtype",
        "conv_state_shapes",
    ),
}
# With MLA one rank stores these, and all load them.
_REPLICATED = ("MLATokenToKVPoolHost", "DSAIndexerPoolHost")


class Pool:
    """A page is a chunk. A failed transfer is a miss, since raising would end SGLang's thread."""

    def __init__(
        self, store: Store, config: Any, model: str, fields: dict[str, str], name: str, host: Any
    ) -> None:
        kind = type(host).__name__
        if kind not in _SHAPES:
            raise refusal(f"its {name} pool is a {kind}, and only {', '.join(_SHAPES)} are known")
        self.host = host
        # SGLang lists K and V layer by layer, and its flat pages have every K first.
        self._is_interleaved = kind == "MHATokenToKVPoolHost" and host.layout == "layer_first"
        try:
            _, lengths = self._locate(torch.arange(host.page_size))
        except (AttributeError, NotImplementedError, ValueError) as error:
            raise refusal(f"its {name} pool cannot say where its pages are: {error}") from error
        self._page_bytes = sum(lengths)
        if room := lack_of_room(store, self._page_bytes):
            raise refusal(f"a page of its {name} pool is {self._page_bytes} bytes, but {room}")

        shape = ", ".join(f"{axis} {getattr(host, axis)}" for axis in _SHAPES[kind])
        self._store, self._model = store, model
        # Every pool of every rank loads the same tokens.
        self._is_counted = name == "kv" and not any(
            [config.tp_rank, config.pp_rank, config.attn_cp_rank]
        )
        self._fields = fields | {
            "pool": name,
            "layout": f"{host.layout} of {host.dtype}, {shape}, {self._page_bytes} bytes",
            "first_layer": str(getattr(host, "start_layer", 0)),
            "rank": rank_field(config, config.is_rank_replicated and kind in _REPLICATED),
        }
        self._latest = self._name(ENGINE.state.fields)

    @property
    def named(self) -> _native.Named:
        """The pages of the weights that the engine holds now."""
        return self._named(ENGINE.state)

    def get(self, keys: Sequence[str], pages: Any) -> list[bool]:
        """`pages` is a list of flat pages, or a tensor with the pool's index of each token."""
        try:
            return self._named(ENGINE.use()).get(keys, self._chunks(pages)) if keys else []
        except Error as error:
            _LOGGER.warning("SGLang's load failed: %s", error)
            return [False] * len(keys)

    def set(self, keys: Sequence[str], pages: Any) -> list[bool]:
        state = ENGINE.state
        if not keys or not state.may_store:
            return [False] * len(keys)
        try:
            return [self._named(state).put(keys, self._chunks(pages))] * len(keys)
        except Error as error:
            _LOGGER.warning("SGLang's store failed: %s", error)
            return [False] * len(keys)

    def _named(self, state: State) -> _native.Named:
        latest = self._latest
        if latest[0] != state.fields:
            latest = self._latest = self._name(state.fields)
        return latest[1]

    def _name(self, weights: dict[str, str]) -> tuple[dict[str, str], _native.Named]:
        fields, tokens = self._fields | weights, self.host.page_size
        return weights, _native.Named(
            self._store, self._model, "", tokens, fields, self._is_counted
        )

    def _chunks(self, pages: Any) -> Any:
        if isinstance(pages, list):
            if any(page.nbytes != self._page_bytes for page in pages):
                raise InputError(f"a page of this pool has {self._page_bytes} bytes")
            return pages
        # The pool turns any index into an address.
        size, page_size = self.host.size, self.host.page_size
        if pages is None or not len(pages) or len(pages) % page_size:
            raise InputError(f"the host indices are not whole pages of {page_size} tokens")
        starts = pages[::page_size]
        if bool(((starts < 0) | (starts >= size) | (starts % page_size != 0)).any()):
            raise InputError(f"the host indices are not pages of a pool of {size} tokens")
        return self._locate(pages)

    def _locate(self, indices: Any) -> tuple[list[int], list[int]]:
        addresses, lengths = self.host.get_page_buffer_meta(indices)
        runs = len(addresses) * self.host.page_size // len(indices)
        if self._is_interleaved:
            for at in range(0, len(addresses), runs):
                page = addresses[at : at + runs]
                addresses[at : at + runs] = page[::2] + page[1::2]
        return addresses, lengths[:runs]
