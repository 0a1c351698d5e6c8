"""What a request asks to be done with its prompt's chunks, if the operator allows it to ask."""

from typing import Any

from kvrack.vllm._log import log

Hint = tuple[str, int]
"""`pin`, `unpin` or `prefetch`, and a pin's seconds."""

MAX_PIN_SECONDS = 86_400
_KEYS = ("kvrack_pin_seconds", "kvrack_unpin", "kvrack_prefetch")


class Hints:
    def __init__(self, is_allowed: bool) -> None:
        self._is_allowed = is_allowed
        self._has_warned = False

    def of(self, request: Any, *, may_store: bool, may_load: bool) -> Hint | None:
        """A router replaces `kv_transfer_params`, so `vllm_xargs` serves too."""
        extra = request.sampling_params and request.sampling_params.extra_args
        sources = [it for it in (extra, request.kv_transfer_params) if isinstance(it, dict)]
        given = {key: source[key] for source in sources for key in _KEYS if key in source}
        if not given:
            return None
        if not self._is_allowed:
            if not self._has_warned:
                self._has_warned = True
                log.warning("kvrack ignores the hints of requests; set allow_hints to heed them")
            return None
        if (seconds := given.get("kvrack_pin_seconds")) is not None:
            if type(seconds) is int and 1 <= seconds <= MAX_PIN_SECONDS:
                return ("pin", seconds) if may_store else None
            log.warning(
                "Request %s is not pinned: kvrack_pin_seconds must be a whole number from 1 to %d",
                request.request_id,
                MAX_PIN_SECONDS,
            )
        elif given.get("kvrack_unpin") == 1:
            return "unpin", 0
        elif given.get("kvrack_prefetch") == 1 and may_load:
            return "prefetch", 0
        return None
