"""Keeps the name of an engine's chunks true while its weights change."""

import secrets

from kvrack._engines import digest
from kvrack.vllm._log import log
from kvrack.vllm._messages import RankState


class Namespace:
    def __init__(self, fields: dict[str, str], ranks: list[RankState], has_prefix_cache: bool):
        self.fields = fields | _weights(ranks)
        self.may_store = True
        """False while vLLM's prefix cache may hold KV that the name does not describe."""
        self._has_prefix_cache = has_prefix_cache
        self._has_kv = False
        if not all(rank.is_known for rank in ranks):
            log.warning(
                "kvrack could not see all of the weights as they were loaded, so this engine "
                "shares no chunk with other engines, nor with itself after a restart"
            )

    def note_kv(self) -> None:
        """vLLM computes or loads something, which its prefix cache will keep."""
        self._has_kv = self._has_prefix_cache

    def note_reset(self) -> None:
        """vLLM's prefix cache is empty."""
        if not self.may_store:
            log.info("vLLM's prefix cache has been reset, so kvrack stores again")
        self._has_kv, self.may_store = False, True

    def update(self, ranks: list[RankState]) -> bool:
        """Says whether the KV that requests hold, or are loading, can no longer be trusted."""
        before, self.fields = self.fields, self.fields | _weights(ranks)
        if self.fields != before:
            log.info(
                "The weights have changed; kvrack now knows them as %s", self.fields["weights"]
            )
        elif not any(rank.is_spoiled for rank in ranks):
            return False
        if self._has_kv and self.may_store:
            self.may_store = False
            log.warning(
                "vLLM's prefix cache may hold KV that the present weights did not compute, so "
                "kvrack stores nothing until that cache is reset"
            )
        return True

    def leave_chunks_behind(self) -> None:
        self.fields = self.fields | {"reset": secrets.token_hex(16)}


def _weights(ranks: list[RankState]) -> dict[str, str]:
    """Each rank's KV depends on the weights of the others."""
    fields = {"weights": digest([rank.weights for rank in ranks])}
    if any(rank.drafts for rank in ranks):
        fields["draft_weights"] = digest([rank.drafts for rank in ranks])
    return fields
