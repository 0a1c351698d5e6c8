"""The class that vLLM makes, once in its scheduler and once in each worker."""

from typing import Any

from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorBase_V1, SupportsHMA

from kvrack import connect
from kvrack._engines import find_server
from kvrack.vllm import _compat
from kvrack.vllm._scheduler import SchedulerHooks
from kvrack.vllm._settings import Settings, geometry
from kvrack.vllm._worker import WorkerHooks


class KvrackConnector(SchedulerHooks, WorkerHooks, KVConnectorBase_V1, SupportsHMA):
    """Keeps vLLM's KV cache in the kvrack server of this host."""

    def __init__(self, vllm_config: Any, role: Any, kv_cache_config: Any) -> None:
        super().__init__(vllm_config, role, kv_cache_config)
        self._settings = Settings.read(vllm_config.kv_transfer_config.kv_connector_extra_config)
        self._groups = _compat.groups(kv_cache_config)
        self._geometry = geometry(vllm_config, self._groups, self._settings)
        self._socket = find_server(self._settings.socket, self._settings.config)
        self._store = connect(self._socket)

    @property
    def requires_kv_delivery(self) -> bool:
        """A save that is lost is only a later miss."""
        return False

    @classmethod
    def only_restores_canonical_kv(cls, kv_transfer_config: Any) -> bool:
        return True

    def shutdown(self) -> None:
        self.unregister_kv_caches()
        self._store.close()
