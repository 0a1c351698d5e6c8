"""One of SGLang's host pools: where its pages lie, and the namespace that they are stored in."""

import logging
from collections.abc import Sequence
from itertools import chain, compress
from typing import Any, NamedTuple

import torch

from kvrack import Error, InputError, Store, _native
from kvrack._engines import lack_of_room, refusal
from kvrack.sglang._engine import ENGINE, State
from kvrack.sglang._identity import deepseek_v4_encoding, is_first_replica, rank_field

_LOGGER = logging.getLogger("kvrack")


class _Kind(NamedTuple):
    shape: tuple[str, ...]
    """The attributes that arrange the bytes of a page."""
    is_replicated: bool = False
    """All tensor ranks hold the same pages, if SGLang says so of the engine's KV."""


_HEADS = ("layer_num", "head_num", "head_dim")
# The classes of host pool that are served. A subclass is not, since it may hold buffers that the
# inherited methods leave out, as Ascend's MXFP8 pool does with its scales.
_KINDS = {
    "MHATokenToKVPoolHost": _Kind(_HEADS),
    "AsymmetricMHATokenToKVPoolHost": _Kind((*_HEADS, "v_head_dim")),
    "MHATokenToKVPoolMXFP8Host": _Kind((*_HEADS, "k_sf_page_bytes", "v_sf_page_bytes")),
    "MHATokenToKOnlyPoolHost": _Kind(_HEADS),
    "MiniMaxM3Nvfp4MainKVPoolHost": _Kind(("layer_num", "row_bytes")),
    "MiniMaxM3Nvfp4IndexKPoolHost": _Kind(("layer_num", "row_bytes")),
    "QSAIndexerPoolHost": _Kind(("layer_num", "item_bytes")),
    "MambaPoolHost": _Kind(
        ("num_mamba_layers", "temporal_state_shape", "temporal_dtype", "conv_state_shapes")
    ),
    "MLATokenToKVPoolHost": _Kind(
        ("layer_num", "kv_lora_rank", "qk_rope_head_dim", "kv_cache_dim"), is_replicated=True
    ),
    "DSAIndexerPoolHost": _Kind(("layer_num", "indexer_dtype"), is_replicated=True),
    "LogicalHostPool": _Kind(("layer_num",), is_replicated=True),
    "DeepSeekV4PagedHostPool": _Kind(("layer_num", "item_bytes"), is_replicated=True),
    "DeepSeekV4StateHostPool": _Kind(("layer_num", "ring_size"), is_replicated=True),
}


class Pool:
    """A page is a chunk. A failed transfer is a miss, since raising would end SGLang's thread."""

    def __init__(
        self, store: Store, config: Any, model: str, fields: dict[str, str], name: str, host: Any
    ) -> None:
        kind = type(host).__name__
        if kind not in _KINDS:
            raise refusal(f"its {name} pool is a {kind}, and only {', '.join(_KINDS)} are known")
        self.host = host
        # SGLang lists K and V layer by layer, and its flat pages have every K first.
        self._is_interleaved = kind == "MHATokenToKVPoolHost" and host.layout == "layer_first"
        self._is_copied = False
        """The pool gives no addresses, so each page goes through a flat copy."""
        try:
            self._page_bytes = sum(self._locate(torch.arange(host.page_size))[1])
        except (NotImplementedError, ValueError):
            self._is_copied, self._page_bytes = True, host.get_data_page(0).nbytes
        if room := lack_of_room(store, self._page_bytes):
            raise refusal(f"a page of its {name} pool is {self._page_bytes} bytes, but {room}")

        shape = ", ".join(f"{axis} {getattr(host, axis)}" for axis in _KINDS[kind].shape)
        is_replicated = config.is_rank_replicated and _KINDS[kind].is_replicated
        self._is_writer = not is_replicated or is_first_replica(config)
        self._store, self._model = store, model
        # Every pool of every rank loads the same tokens.
        self._is_counted = name == "kv" and not any(
            [config.tp_rank, config.pp_rank, config.attn_cp_rank]
        )
        self._fields = fields | {
            "pool": name,
            "layout": f"{host.layout} of {host.dtype}, {shape}, {self._page_bytes} bytes",
            "first_layer": str(getattr(host, "start_layer", 0)),
            "rank": rank_field(config, is_replicated),
        }
        # The model's name has only the KV pool's format, and a draft's pool may have another.
        if (tag := host.storage_format_tag) and tag not in fields["format"]:
            self._fields["format"] += f" {tag}"
        if kind.startswith("DeepSeekV4"):
            self._fields["encoding"] = deepseek_v4_encoding()
        self._latest = self._name(ENGINE.state.fields)

    @property
    def named(self) -> _native.Named:
        """The pages of the weights that the engine holds now."""
        return self._named(ENGINE.state)

    def get(self, keys: Sequence[str], pages: Any) -> list[bool]:
        """`pages` is a list of flat pages, or a tensor with the pool's index of each token."""
        if not keys:
            return []
        try:
            chunks = self._chunks(pages, is_load=True)
            loaded = self._named(ENGINE.use()).get(keys, chunks)
        except Error as error:
            _LOGGER.warning("SGLang's load failed: %s", error)
            return [False] * len(keys)
        if self._is_copied and not isinstance(pages, list):
            for start, page in compress(zip(self._starts(pages), chunks, strict=True), loaded):
                self.host.set_from_flat_data_page(start, page)
        return loaded

    def set(self, keys: Sequence[str], pages: Any) -> list[bool]:
        state = ENGINE.state
        if not keys or not state.may_store:
            return [False] * len(keys)
        if not self._is_writer:
            return [True] * len(keys)
        try:
            return [self._named(state).put(keys, self._chunks(pages, is_load=False))] * len(keys)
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

    def _chunks(self, pages: Any, is_load: bool) -> Any:
        is_flat = isinstance(pages, list)
        if is_flat and any(page.nbytes != self._page_bytes for page in pages):
            raise InputError(f"a page of this pool has {self._page_bytes} bytes")
        each = pages if is_flat else self._starts(pages)
        # DeepSeek V4's KV pool holds no bytes, and only numbers the pages of its other pools. A
        # chunk cannot be empty, so one byte stands for such a page.
        if not self._page_bytes:
            return [bytearray(1) for _ in each]
        if is_flat:
            return pages
        if not self._is_copied:
            return self._locate(pages)
        if is_load:
            return [self.host.get_dummy_flat_data_page() for _ in each]
        return [self.host.get_data_page(start).contiguous() for start in each]

    def _starts(self, indices: Any) -> list[int]:
        # The pool turns any index into an address.
        size, page_size = self.host.size, self.host.page_size
        if indices is None or not len(indices) or len(indices) % page_size:
            raise InputError(f"the host indices are not whole pages of {page_size} tokens")
        starts: list[int] = indices[::page_size].tolist()
        if any(not 0 <= start < size or start % page_size for start in starts):
            raise InputError(f"the host indices are not pages of a pool of {size} tokens")
        return starts

    def _locate(self, indices: Any) -> tuple[list[int], list[int]]:
        meta: Any = self.host.get_page_buffer_meta(indices) or ([], [])
        addresses, lengths = meta
        # MXFP8 gives K with its scales as one list, and V with its scales as another.
        if addresses and isinstance(addresses[0], list):
            addresses, lengths = list(chain(*addresses)), list(chain(*lengths))
        runs = len(addresses) * self.host.page_size // len(indices)
        if self._is_interleaved:
            for at in range(0, len(addresses), runs):
                page = addresses[at : at + runs]
                addresses[at : at + runs] = page[::2] + page[1::2]
        return addresses, lengths[:runs]
