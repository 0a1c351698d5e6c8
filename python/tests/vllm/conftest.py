"""Tiny random models, and engines that run them."""

import contextlib

import pytest
from engines import ENVIRONMENT, IS_NEWEST, Process


def pytest_collection_modifyitems(config, items):
    """The newest vLLM is slow without a GPU, so only the tests that are marked for it run there."""

    def runs(item):
        return "newest" in item.keywords if IS_NEWEST else "only_newest" not in item.keywords

    config.hook.pytest_deselected(items=[item for item in items if not runs(item)])
    items[:] = filter(runs, items)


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
    """Starts an engine. `extra` is the connector's settings, or a server to join.

    `beside` gives the children of a `MultiConnector`, from kvrack's own config. `before` runs in
    the engine's process before vLLM starts.
    """
    with contextlib.ExitStack() as running:

        def engine(extra, model="llama", beside=None, before=None, module=None, **options):
            transfer = {
                "kv_connector": "KvrackConnector",
                "kv_connector_module_path": module,
                "kv_role": "kv_both",
                "kv_connector_extra_config": (
                    {"socket": str(extra.socket)} if hasattr(extra, "socket") else extra
                ),
            }
            if beside is not None:
                children = {"connectors": beside(transfer)}
                multi = {"kv_connector": "MultiConnector", "kv_connector_extra_config": children}
                transfer = transfer | multi | {"kv_buffer_device": "cpu"}
            process = running.enter_context(contextlib.closing(Process()))
            if before is not None:
                process.run(before)
            process.start(models / model, None if extra is None else transfer, **options)
            return process

        yield engine
