"""`device` runs a test on the CPU, and on a GPU where there is one."""

import importlib.util
import os

import pytest
from rig import RAM

import kvrack

os.environ["HF_HUB_OFFLINE"] = "1"
if not all(map(importlib.util.find_spec, ("torch", "transformers"))):
    collect_ignore_glob = ["test_*.py"]


def pytest_generate_tests(metafunc):
    if "device" not in metafunc.fixturenames:
        return
    import torch

    no_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="torch sees no CUDA device")
    # CI has no GPU, and takes a skip for a failure.
    is_listed = torch.cuda.is_available() or os.environ.get("CI") != "true"
    metafunc.parametrize("device", ["cpu", *[pytest.param("cuda", marks=no_gpu)] * is_listed])


@pytest.fixture
def ram(home):
    with kvrack.open({"tiers": [RAM]}) as store:
        yield store
