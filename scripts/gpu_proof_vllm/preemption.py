"""Many requests share prefixes and too few blocks. Each page that is loaded must be a computed one.

Logprobs depend on the batch, so this compares the pages themselves. They are copied on the
engine's stream and read only at the end, so the check makes the engine wait for nothing that the
connector could have forgotten to wait for.
"""

import collections
from collections.abc import Iterator
from typing import Any, NamedTuple

from gpu_proof_vllm import inside
from gpu_proof_vllm.rig import GIB, Rig, prompt, small

# About 10 ms. A small model would otherwise leave the GPU idle, and no copy could overtake a step.
_DELAY_CYCLES = 20_000_000


def run(rig: Rig, model: str, blocks: int) -> None:
    """`blocks` is the size of the KV cache, in blocks of 64 tokens."""
    engine = rig.engine("the engine", has_core_process=False)
    requests, tokens = (8, 140) if rig.is_rehearsal else (32, 200)
    limits = {
        "max_model_len": 1024,
        "num_gpu_blocks_override": blocks // 2 if rig.is_rehearsal else blocks,
    }
    rig.start_together(model, {engine: small() | limits | rig.kvrack(GIB)})
    prompts = [
        prompt(("shared", number % 4), 384) + prompt(number, 130 + 7 * number)
        for number in range(requests)
    ]
    counts, control = engine.call(_watch, prompts, tokens)
    rig.check(
        "Requests are preempted, and resume from kvrack",
        counts["resumed"] > 0,
        f"{counts['preempted']} preemptions and {counts['loads']} loads, "
        f"{counts['resumed']} of them for a preempted request",
    )
    rig.check(
        "Each page of a hit has the bytes that were computed",
        counts["right"] > 0 and counts["wrong"] == 0,
        f"{counts['right']} pages are right and {counts['wrong']} are wrong",
        **counts,
    )
    rig.check(
        "Control: one changed bit is found",
        control["wrong"] == 1,
        f"{control['wrong']} of {control['wrong'] + control['right']} pages are wrong",
    )


class _Page(NamedTuple):
    is_loaded: bool
    request: Any
    group: int
    end: int
    """The position of the token after its last."""
    copy: Any


class _Watcher:
    """Wraps the scheduler of an engine whose core is in this process."""

    def __init__(self, scheduler: Any) -> None:
        self.spoils_a_page = False
        self._scheduler = scheduler
        self._schedule, self._update = scheduler.schedule, scheduler.update_from_output
        self._counts: collections.Counter[str] = collections.Counter()
        self._pages: list[_Page] = []
        self._seen: set[tuple[str, int, int, int]] = set()
        self._computed: dict[tuple[int, ...], set[bytes]] = collections.defaultdict(set)

    def schedule(self, *args: Any, **kwargs: Any) -> Any:
        """All earlier steps are queued by now, and the next has not yet freed a block."""
        import torch

        for request in self._scheduler.running:
            self._copy_pages(request, is_loaded=False)
        step = self._schedule(*args, **kwargs)
        self._counts["preempted"] += len(step.preempted_req_ids or ())
        if step.total_num_scheduled_tokens and torch.cuda.is_initialized():
            torch.cuda._sleep(_DELAY_CYCLES)
        return step

    def update_from_output(self, step: Any, output: Any, *args: Any, **kwargs: Any) -> Any:
        transfers = output.kv_connector_output
        for request_id in (transfers and transfers.finished_recving) or ():
            request = self._scheduler.requests[request_id]
            self._counts["loads"] += 1
            self._counts["resumed"] += bool(request.num_preemptions)
            self._copy_pages(request, is_loaded=True)
        return self._update(step, output, *args, **kwargs)

    def judge(self) -> collections.Counter[str]:
        """The counts since the last call."""
        for page in self._pages:
            tokens = page.group, *page.request.all_token_ids[: page.end]
            content = page.copy.cpu().numpy().tobytes()
            if not page.is_loaded:
                self._computed[tokens].add(content)
            elif content in self._computed[tokens]:
                self._counts["right"] += 1
            else:
                self._counts["wrong"] += 1
                print(
                    f"Request {page.request.request_id} has a wrong page in group {page.group}, "
                    f"before token {page.end}; {len(self._computed[tokens])} were computed for it"
                )
        counts, self._counts, self._pages = self._counts, collections.Counter(), []
        return counts

    def _copy_pages(self, request: Any, is_loaded: bool) -> None:
        import torch

        for group, end, block in self._full_blocks(request):
            place = request.request_id, request.num_preemptions, group, end
            if place in self._seen:
                continue
            self._seen.add(place)
            layers = [layer[block].view(torch.uint8) for layer in self._layers(group)]
            if is_loaded and self.spoils_a_page:
                self.spoils_a_page = False
                layers[-1][(-1,) * layers[-1].dim()] ^= 1
            copy = torch.cat([layer.flatten() for layer in layers])
            self._pages.append(_Page(is_loaded, request, group, end, copy))

    def _full_blocks(self, request: Any) -> Iterator[tuple[int, int, int]]:
        size = self._scheduler.vllm_config.cache_config.block_size
        ends = range(size, request.num_computed_tokens + 1, size)
        tables = self._scheduler.kv_cache_manager.get_block_ids(request.request_id)
        for group, table in enumerate(tables):
            # Block 0 stands for one that has left a sliding window.
            yield from ((group, end, it) for end, it in zip(ends, table, strict=False) if it)

    def _layers(self, group: int) -> list[Any]:
        config = self._scheduler.kv_cache_config
        layers = self._scheduler.vllm_config.compilation_config.static_forward_context
        names = config.kv_cache_groups[group].layer_names
        return [layers[name].kv_cache.unflatten(0, (config.num_blocks, -1)) for name in names]


def _watch(
    prompts: list[inside.Prompt], tokens: int
) -> tuple[collections.Counter[str], collections.Counter[str]]:
    """Gives the counts of two passes over the prompts, and those of the control."""
    import torch

    scheduler = inside.llm.llm_engine.engine_core.engine_core.scheduler
    watcher = _Watcher(scheduler)
    scheduler.schedule, scheduler.update_from_output = watcher.schedule, watcher.update_from_output
    with torch.inference_mode():
        for _ in range(2):
            inside.generate(prompts, tokens)
        counts = watcher.judge()
        inside.forget()
        watcher.spoils_a_page = True
        inside.generate(prompts[:1], tokens=1)
        return counts, watcher.judge()
