"""Tiny random models, and engines that run them."""

import contextlib

import pytest
from engines import ENVIRONMENT, Process


@pytest.fixture(scope="session")
def models(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    with pytest.MonkeyPatch.context() as patch:
        for name, value in (ENVIRONMENT | {"VLLM_CACHE_ROOT": str(folder / "cache")}).items():
            patch.setenv(name, value)
        with contextlib.closing(process := Process()):
            process.make_models(folder)
        yield folder


@pytest.fixture
def engine(models, home):
    """Starts an engine. `extra` is the connector's settings, or a server to join."""
    with contextlib.ExitStack() as running:

        def engine(extra, model="llama", policy="recompute", **options):
            transfer = {
                "kv_connector": "KvrackConnector",
                "kv_role": "kv_both",
                "kv_load_failure_policy": policy,
                "kv_connector_extra_config": (
                    {"socket": str(extra.socket)} if hasattr(extra, "socket") else extra
                ),
            }
            process = running.enter_context(contextlib.closing(Process()))
            process.start(models / model, None if extra is None else transfer, **options)
            return process

        yield engine
