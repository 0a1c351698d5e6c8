"""Names LoRA adapters by their content.

vLLM knows an adapter by its number, and in its prefix cache by its name and path. It reads the
files when it sees fit. So once the files behind any of those change, nobody can say which weights a
block was computed with, and that adapter passes the cache by until the engine restarts.
"""

import logging
from pathlib import Path
from typing import Any, NamedTuple

from vllm import envs

from kvrack import Error, _native
from kvrack._engines import local_copy

_log = logging.getLogger("vllm.kvrack")


class _Files(NamedTuple):
    path: Path
    stamps: list[tuple[str, int, int]]


class Adapters:
    def __init__(self) -> None:
        self._seen: dict[object, _Files | None] = {}
        self._contents: dict[Path, tuple[_Files, str | None]] = {}

    def identify(self, lora: Any) -> str | None:
        """A fingerprint of the weights that the engine uses for `lora`, if that can be known."""
        if envs.VLLM_ALLOW_RUNTIME_LORA_UPDATING:
            # The weights may be swapped under a running request, and the scheduler is not told.
            return None
        keys = [lora.lora_int_id, (lora.lora_name, lora.lora_path)]
        try:
            files = _files(lora.lora_path)
            if files is None and not any(key in self._seen for key in keys):
                # The worker may be about to download it.
                return None
            before = [self._seen.setdefault(key, files) for key in keys]
            if files is not None and all(seen == files for seen in before):
                content = self._content(files)
                return content and content + (" 3d" if lora.is_3d_lora_weight else "")
            reason = "its files have changed"
        except (OSError, Error) as error:
            reason = str(error)
        if any(self._seen.get(key, True) for key in keys):
            _log.warning("kvrack no longer caches adapter %s: %s", lora.lora_name, reason)
        self._seen.update(dict.fromkeys(keys))
        return None

    def _content(self, files: _Files) -> str | None:
        known = self._contents.get(files.path)
        if known is None or known[0] != files:
            known = self._contents[files.path] = (files, _native.fingerprint(files.path))
        return known[1]


def _files(name: str) -> _Files | None:
    if (path := local_copy(name)) is None:
        return None
    stats = [(file.name, file.stat()) for file in sorted(path.glob("adapter_*"))]
    return _Files(path, [(file, stat.st_size, stat.st_ctime_ns) for file, stat in stats])
