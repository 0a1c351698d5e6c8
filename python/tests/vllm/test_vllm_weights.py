"""A key names the weights that computed the KV, whenever and however they change."""

import logging
import shutil
from unittest import mock

import inside
import pytest
from engines import CHUNK, prompt
from rig import RAM

import kvrack

PROMPT, OTHER = prompt(1), prompt(2)
HIT = 3 * CHUNK


def reload(folder):
    inside.llm.collective_rpc("reload_weights", kwargs={"weights_path": str(folder)})


def scale_a_norm(model):
    model.model.layers[0].input_layernorm.weight.data.mul_(2)


def write_by_rpc():
    inside.llm.apply_model(scale_a_norm)


def own_model():
    return inside.vllm_core().model_executor.driver_worker.get_model()


def write_directly():
    """As a trainer in the engine's own process does."""
    scale_a_norm(own_model())


def load_a_norm_directly():
    import torch

    own_model().load_weights([("model.layers.1.input_layernorm.weight", torch.full([128], 3.0))])


def transfer(folder, backend):
    """An update by vLLM's own calls. A stand-in for the transport reads the tensors from a file."""
    from safetensors.torch import load_file
    from vllm.model_executor.model_loader import reload as layerwise

    worker, model = inside.vllm_core().model_executor.driver_worker.worker, own_model()
    worker.vllm_config.weight_transfer_config = mock.Mock(backend=backend)
    worker.weight_transfer_engine = mock.Mock(
        start_weight_update=lambda: layerwise.initialize_layerwise_reload(model),
        update_weights=lambda tensors: model.load_weights(list(tensors.items())),
        finish_weight_update=lambda: layerwise.finalize_layerwise_reload(
            model, worker.model_config
        ),
    )
    tensors = load_file(folder / "model.safetensors")
    inside.llm.collective_rpc("start_weight_update")
    for names in (list(tensors)[:5], list(tensors)[5:]):
        inside.llm.collective_rpc("update_weights", args=({name: tensors[name] for name in names},))
    inside.llm.collective_rpc("finish_weight_update")


def fail_a_transfer():
    worker = inside.vllm_core().model_executor.driver_worker.worker
    worker.weight_transfer_engine = mock.Mock(update_weights=mock.Mock(side_effect=OSError))
    inside.llm.collective_rpc("start_weight_update")
    with pytest.raises(OSError):
        inside.llm.collective_rpc("update_weights", args=({},))


def stored(server):
    with kvrack.connect(server.socket) as store:
        return store.status()["stored_chunks"]


@pytest.mark.parametrize(
    ("model", "edited"), [("llama", "one k_proj"), ("int8", "one int8 k_proj")], ids=str
)
def test_one_changed_number_misses_and_files_that_change_later_do_not_count(
    engine, serve, models, home, model, edited
):
    server, folder = serve(RAM), shutil.copytree(models / model, home / "model")
    first = engine(server, folder)
    shutil.copy(models / edited / "model.safetensors", home / "edited")
    (home / "edited").replace(folder / "model.safetensors")
    first.forget()
    first.ask(PROMPT)
    own = first.ask(PROMPT)
    first.close()
    assert engine(server, folder).ask(PROMPT).cached == 0
    assert engine(server, model).ask(PROMPT) == own


@pytest.mark.newest
def test_reloaded_weights_share_chunks_with_those_who_started_on_them(engine, serve, models):
    server = serve(RAM)
    trainer, bystander = engine(server), engine(server, "one k_proj")
    trainer.ask(PROMPT)
    before = trainer.ask(PROMPT)
    bystander.ask(OTHER)
    after = bystander.ask(OTHER)
    bystander.finish_saves()

    # Until the reset, vLLM's own cache would feed old KV into what is stored.
    trainer.run(reload, models / "one k_proj")
    count = stored(server)
    trainer.ask(PROMPT + OTHER)
    trainer.finish_saves()
    assert stored(server) == count
    assert "stores nothing until that cache is reset" in trainer.logged()[-1]

    trainer.forget()
    assert trainer.ask(OTHER) == after
    assert trainer.ask(PROMPT).cached == 0
    own = trainer.ask(PROMPT)
    trainer.finish_saves()
    assert bystander.ask(PROMPT) == own != before

    # A reset just before the change does as well as one after it.
    trainer.forget()
    trainer.run(reload, models / "llama")
    assert trainer.ask(PROMPT) == before
    assert trainer.ask(OTHER).cached == 0
    trainer.forget()
    assert trainer.ask(OTHER).cached == HIT


def test_reloaded_experts_share_nothing_with_an_engine_that_started_on_them(engine, serve, models):
    """On the CPU, vLLM packs reloaded experts in another way than it does at a start."""
    server = serve(RAM)
    trainer = engine(server, "experts")
    trainer.run(reload, models / "retrained experts")
    trainer.ask(PROMPT)
    trainer.forget()
    assert trainer.ask(PROMPT).cached == HIT
    assert engine(server, "retrained experts").ask(PROMPT).cached == 0


def test_two_ranks_that_share_the_hashing_see_a_change_to_either_share(engine, serve, models):
    cached = engine(serve(RAM), tensor_parallel_size=2)
    hits = []
    for name in ("llama", "one k_proj", "one up_proj", "llama"):
        cached.run(reload, models / name)
        cached.forget()
        hits.append(cached.ask(PROMPT).cached)
    assert hits == [0, 0, 0, HIT]


def test_weights_that_a_trainer_writes_or_sends_get_a_name_of_their_own(engine, serve, models):
    server = serve(RAM)
    trainer = engine(server)
    trainer.ask(PROMPT)
    first = trainer.ask(PROMPT)
    for change in (write_by_rpc, write_directly, load_a_norm_directly):
        trainer.run(change)
        trainer.forget()
        assert trainer.ask(PROMPT).cached == 0, change
        own = trainer.ask(PROMPT)
        trainer.forget()
        assert trainer.ask(PROMPT) == own, change

    trainer.run(transfer, models / "llama", "sparse_nccl")
    trainer.forget()
    assert trainer.ask(PROMPT).cached == 0
    trainer.run(transfer, models / "llama", "nccl")
    trainer.forget()
    assert trainer.ask(PROMPT) == first

    trainer.run(fail_a_transfer)
    trainer.forget()
    told = len(trainer.logged(logging.INFO))
    assert trainer.ask(PROMPT, tokens=20).cached == 0
    assert len(trainer.logged(logging.INFO)) == told + 1
    trainer.forget()
    assert trainer.ask(PROMPT).cached == HIT
    trainer.run(transfer, models / "llama", "nccl")

    # The scheduler hears of this change only from the worker, after it has found the old hit.
    trainer.forget()
    trainer.ask([1, 2, 3])
    trainer.run(load_a_norm_directly)
    count, got = stored(server), trainer.ask(PROMPT)
    trainer.ask(OTHER)
    trainer.forget()
    assert stored(server) == count
    assert got.logprobs == trainer.ask(PROMPT, salt="never seen").logprobs


def test_a_draft_is_known_by_its_weights(engine, serve, models):
    def with_draft(name):
        draft = {"method": "draft_model", "model": str(models / name), "num_speculative_tokens": 2}
        return engine(server, speculative_config=draft)

    server = serve(RAM)
    first = with_draft("llama")
    first.ask(PROMPT)
    first.close()
    assert [with_draft(name).ask(PROMPT).cached for name in ("one k_proj", "llama")] == [0, HIT]


def test_a_loader_that_reads_no_checkpoint_is_known_by_what_it_wrote(engine, serve):
    server = serve(RAM)
    first = engine(server, load_format="dummy")
    first.ask(PROMPT)
    first.close()
    second = engine(server, load_format="dummy")
    assert second.ask(PROMPT).cached == HIT
    assert second.logged() == []


def test_offline_and_online_replicas_share_one_name(engine, serve, models, home):
    """Offline, vLLM names a model of the hub by the folder of its snapshot."""
    server = serve(RAM)
    online = engine(server, served_model_name="org/tiny")
    online.ask(PROMPT)
    online.close()
    snapshot = shutil.copytree(models / "llama", home / "models--org--tiny/snapshots" / ("a" * 40))
    assert engine(server, snapshot, served_model_name=None).ask(PROMPT).cached == HIT
