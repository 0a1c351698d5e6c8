"""Watches a request inside an engine: what was loaded for it, and what its draft did."""

import collections
import contextlib
import zlib
from typing import NamedTuple
from unittest import mock

import inside


class Drafts(NamedTuple):
    """What a speculator did for one request. Without one, all three are empty."""

    # The tokens that it proposed after each step.
    proposed: list
    # How many of each proposal the model accepted.
    accepted: list
    # A checksum of the draft model's logits for each proposed token.
    logits: list


class Outcome(NamedTuple):
    cached: int
    # How many of the cached tokens came from the connector.
    loaded: int
    logprobs: list
    drafts: Drafts
    # Whether a recurrent state was saved from the middle of a step.
    has_checkpoint: bool

    @property
    def reply(self):
        return [max(step, key=step.get) for step in self.logprobs]


class Part(NamedTuple):
    """The layers of one group, on one rank, that have pages of one size and one owner."""

    rank: int
    group: int
    manager: str
    page_bytes: int
    is_draft: bool
    layers: tuple


def parts():
    return [part for found in inside.llm.collective_rpc(_parts_of_rank) for part in found]


def _parts_of_rank(worker):
    runner, layers = worker.model_runner, collections.defaultdict(tuple)
    drafting = getattr(runner.speculator, "draft_attn_layer_names", ())
    for number, group in enumerate(runner.kv_cache_config.kv_cache_groups):
        for name, spec in group.kv_cache_specs.items():
            manager = group.manager_cls.__name__.removesuffix("Manager")
            layers[number, manager, spec.page_size_bytes, name in drafting] += (name,)
    return [Part(worker.rank, *kind, names) for kind, names in layers.items()]


def _zero(worker, part, blocks):
    if worker.rank != part.rank:
        return
    layers = worker.vllm_config.compilation_config.static_forward_context
    count = worker.model_runner.kv_cache_config.num_blocks
    for name in part.layers:
        cache = layers[name].kv_cache
        for tensor in cache if isinstance(cache, tuple | list) else [cache]:
            tensor.unflatten(0, (count, -1))[blocks] = 0


def start_afresh():
    """Empties vLLM's own cache and zeroes its pages, so none is right without being loaded."""
    inside.forget()
    for part in parts():
        inside.llm.collective_rpc(_zero, args=(part, slice(None)))


@contextlib.contextmanager
def _watching(owner, method, watch):
    """Gives `watch` the result and the arguments of each call of a method."""
    original = getattr(owner, method)

    def watched(*args, **kwargs):
        result = original(*args, **kwargs)
        watch(result, *args, **kwargs)
        return result

    with mock.patch.object(owner, method, watched):
        yield


@contextlib.contextmanager
def _watching_drafts():
    import torch

    drafts, scheduler = Drafts([], [], []), inside.vllm_scheduler()
    if scheduler.vllm_config.speculative_config is None:
        yield drafts
        return
    speculator = inside.llm.llm_engine.model_executor.driver_worker.model_runner.speculator

    def note_proposal(tokens, *args, **kwargs):
        drafts.proposed.append(tokens.tolist())

    def note_acceptance(stats, *args, num_accepted_tokens, **kwargs):
        drafts.accepted.append(num_accepted_tokens)

    def note_logits(logits, *args):
        drafts.logits.append(zlib.crc32(logits.contiguous().view(torch.uint8).numpy()))

    with contextlib.ExitStack() as watches:
        watches.enter_context(_watching(speculator, "propose", note_proposal))
        watches.enter_context(_watching(scheduler, "make_spec_decoding_stats", note_acceptance))
        # N-gram drafts come from no model.
        if hasattr(speculator, "compute_draft_logits"):
            watches.enter_context(_watching(speculator, "compute_draft_logits", note_logits))
        yield drafts


def ask(prompt, zeroed=None, **sampling):
    """`zeroed` is a part whose pages are zeroed after the load, before the request goes on."""
    scheduler, loaded, checkpoints = inside.vllm_scheduler(), [], []

    def note_load(result, request, blocks, tokens):
        loaded.append(tokens)

    def after_step(result, step, output):
        checkpoints.append(step.mamba_prefill_checkpoints)
        transfers = output.kv_connector_output
        for request_id in (zeroed and transfers and transfers.finished_recving) or ():
            blocks = scheduler.kv_cache_manager.get_block_ids(request_id)[zeroed.group]
            inside.llm.collective_rpc(_zero, args=(zeroed, blocks))

    with (
        _watching(scheduler.connector, "update_state_after_alloc", note_load),
        _watching(scheduler, "update_from_output", after_step),
        _watching_drafts() as drafts,
    ):
        answer = inside.ask(prompt, **sampling)
    return Outcome(answer.cached, sum(loaded), answer.logprobs, drafts, any(checkpoints))
