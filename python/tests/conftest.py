"""Fixtures. `store` and `start` run each test twice: embedded, and through a server."""

import contextlib
import os
import tempfile
from pathlib import Path

import pytest
from rig import RAM, Server

import kvrack


def pytest_sessionfinish(session):
    """CI has every prerequisite, so there a skip is a failure."""
    reporter = session.config.pluginmanager.get_plugin("terminalreporter")
    if os.environ.get("CI") == "true" and reporter.stats.get("skipped"):
        reporter.write_line("\nWith CI=true no test may be skipped.")
        session.exitstatus = pytest.ExitCode.TESTS_FAILED


@pytest.fixture
def home(monkeypatch):
    """The working folder and home of one test. Its path is short enough for a socket."""
    with tempfile.TemporaryDirectory(prefix="kvrack-") as folder, contextlib.chdir(folder):
        for name in list(os.environ):
            if name.startswith("KVRACK_") and not name.startswith("KVRACK_TEST_"):
                monkeypatch.delenv(name)
        for name in ("HOME", "XDG_CACHE_HOME", "XDG_STATE_HOME", "XDG_RUNTIME_DIR"):
            monkeypatch.setenv(name, folder)
        yield Path(folder)


@pytest.fixture
def serve(home):
    """Starts a server on some tiers. It replaces the one before."""
    with contextlib.ExitStack() as running:

        def serve(*tiers):
            running.close()
            server = Server(home, list(tiers))
            running.callback(server.stop)
            return server

        yield serve


@pytest.fixture(params=["open", "connect"])
def target(request, serve):
    """Gives the name of the function that makes a store on some tiers, and its argument."""

    def target(*tiers):
        if request.param == "open":
            return "open", {"tiers": list(tiers)}
        return "connect", str(serve(*tiers).socket)

    return target


@pytest.fixture
def start(target):
    """Gives a store on some tiers. It replaces the one before, as a restart does."""
    with contextlib.ExitStack() as running:

        def start(*tiers):
            running.close()
            function, argument = target(*tiers)
            return running.enter_context(getattr(kvrack, function)(argument))

        yield start


@pytest.fixture
def store(start):
    return start(RAM)


@pytest.fixture
def cache(store):
    return store.cache(model="m", chunk_tokens=4)
