"""What vLLM carries between the scheduler and the workers for the connector."""

import os
import platform
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from vllm.distributed.kv_transfer.kv_connector.v1.base import (
    KVConnectorHandshakeMetadata,
    KVConnectorMetadata,
    KVConnectorWorkerMetadata,
)


@dataclass
class Greeting(KVConnectorHandshakeMetadata):
    """From each worker at start: what only it knows."""

    host_name: str
    boot_id: str
    """The same in all containers of a host."""
    server: tuple[int, int]
    """The device and inode of its socket, whose path may differ between containers."""
    fields: dict[str, str]
    """Its share of the engine's identity."""
    replicated: list[bool]
    """For each group, whether all of its layers here are. The scheduler sees only one layer."""

    @classmethod
    def here(cls, socket: str, fields: dict[str, str], replicated: list[bool]) -> Self:
        boot_id = Path("/proc/sys/kernel/random/boot_id")
        name, stat = platform.node(), os.stat(socket)
        boot = boot_id.read_text() if boot_id.exists() else name
        return cls(name, boot, (stat.st_dev, stat.st_ino), fields, replicated)


@dataclass
class Step(KVConnectorMetadata):
    """To every worker, in each step."""

    plan: bytes | None
    is_idle: bool
    """The step computes nothing."""


@dataclass
class Reports(KVConnectorWorkerMetadata):
    """From the workers: the jobs that have ended, once for each rank, and if they are complete."""

    jobs: list[tuple[int, bool]]

    def aggregate(self, other: "Reports") -> "Reports":
        return Reports(self.jobs + other.jobs)
