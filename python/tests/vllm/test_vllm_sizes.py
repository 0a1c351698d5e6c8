"""The sizes that `kvrack plan --model` is tested against are still those of vLLM's pages."""

import contextlib

import pytest
import simulated_sizes
from engines import ENVIRONMENT, Process

pytestmark = [pytest.mark.newest, pytest.mark.only_newest]


def test_recorded_sizes_of_hybrid_and_latent_models_are_vllms_own(home, monkeypatch):
    for name, value in ENVIRONMENT.items():
        monkeypatch.setenv(name, value)
    # Pages of ordinary attention are the least likely to change, and would double the time.
    cases = [case for case in simulated_sizes.recorded() if not is_ordinary(case)]
    assert cases
    with contextlib.closing(Process()) as process:
        found = process.run(simulated_sizes.measure, cases)
    for case, sizes in zip(cases, found, strict=True):
        assert sizes == case["sizes"], case["config"]


def is_ordinary(case):
    sizes, config = case["sizes"], case["config"]
    has_other_pages = config.keys() & {"kv_lora_rank", "index_head_dim", "sparse_attention_config"}
    return not (sizes["window_bytes"] or sizes["state_bytes"] or has_other_pages)
