"""The wheel's `s3` and `valkey` tiers, with no store to reach."""

import socket

import pytest
from rig import CHUNKS, RAM, TOKENS, cached

import kvrack


@pytest.fixture(params=["s3", "valkey", "redis"])
def unreachable(request):
    """A tier at a loopback port that is ours, and refuses connections."""
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{reserved.getsockname()[1]}"
        s3 = {"bucket": "kv", "endpoint": f"http://{address}", "region": "us-east-1"}
        s3 |= {"access_key_id": "id", "secret_access_key": "hunter2"}
        options = s3 if request.param == "s3" else {"url": f"redis://:hunter2@{address}"}
        yield {"type": request.param, "name": "fleet", "options": options}


def test_a_store_that_is_down_is_bypassed_and_cannot_be_cleared(start, unreachable):
    store = start(RAM, unreachable)
    tier = store.status()["tiers"][1]
    assert (tier["state"], tier["shared"]) == ("bypassed", True)

    cache = store.cache(model="m", chunk_tokens=4)
    assert cache.put(TOKENS, CHUNKS) == 3
    assert cached(cache, TOKENS) == 12
    with pytest.raises(kvrack.Error, match='tier "fleet"') as refusal:
        store.clear(model="m", shared=True)
    assert "hunter2" not in f"{refusal.value} {store.status()}"
    assert cached(cache, TOKENS) == 0
