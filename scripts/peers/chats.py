"""Many people who chat with one OpenAI-compatible server at once."""

import asyncio
import json
import random
import time
from dataclasses import dataclass, field
from itertools import pairwise

import aiohttp
from vllm_serve import MODEL_NAME

from .rounds import PATIENCE, expect

VOCABULARY = 1024


@dataclass(frozen=True)
class Traffic:
    """Each chat starts with a document. Each turn sends the whole chat so far, and a question."""

    chats: int
    turns: int
    # A request that has ended is followed at once by that of the chat which has waited longest.
    at_once: int = 8
    document_tokens: tuple[int, int] = (800, 1600)
    question_tokens: tuple[int, int] = (20, 100)
    reply_tokens: tuple[int, int] = (8, 32)

    @property
    def longest_chat(self) -> int:
        return self.document_tokens[1] + self.turns * (
            self.question_tokens[1] + self.reply_tokens[1]
        )


@dataclass
class Observed:
    """What the clients saw. Times are in seconds."""

    elapsed: float = 0
    first_tokens: list[float] = field(default_factory=list)
    between_tokens: list[float] = field(default_factory=list)
    prompt_tokens: int = 0
    cached_tokens: int = 0


@dataclass
class Chat:
    # Each has its own, so that its lengths do not depend on the order in which replies end.
    rng: random.Random
    tokens: list[int] = field(default_factory=list)
    turns: int = 0

    def write(self, length: tuple[int, int]) -> None:
        self.tokens += self.rng.choices(range(VOCABULARY), k=self.rng.randint(*length))


async def take_turn(
    session: aiohttp.ClientSession, traffic: Traffic, chat: Chat, observed: Observed
) -> None:
    chat.write(traffic.question_tokens)
    wanted = chat.rng.randint(*traffic.reply_tokens)
    body = {"model": MODEL_NAME, "prompt": chat.tokens, "max_tokens": wanted, "temperature": 0}
    body |= {"ignore_eos": True, "return_token_ids": True}
    body |= {"stream": True, "stream_options": {"include_usage": True}}
    started, arrivals, reply = time.perf_counter(), [], []
    async with session.post("/v1/completions", json=body) as response:
        async for line in response.content:
            if not line.startswith(b"data: {"):
                continue
            event = json.loads(line.removeprefix(b"data: "))
            expect("choices" in event, f"a reply, not {event}")
            for choice in event["choices"]:
                reply += choice["token_ids"]
                arrivals += [time.perf_counter()] * len(choice["token_ids"])
            if usage := event.get("usage"):
                details = usage.get("prompt_tokens_details") or {}
                observed.cached_tokens += details.get("cached_tokens", 0)
    expect(len(reply) == wanted, f"a reply of {wanted} tokens, not {len(reply)}")
    observed.prompt_tokens += len(chat.tokens)
    observed.first_tokens.append(arrivals[0] - started)
    observed.between_tokens += [later - earlier for earlier, later in pairwise(arrivals)]
    chat.tokens += reply
    chat.turns += 1


async def run(url: str, traffic: Traffic, seed: str) -> Observed:
    """The same seed gives the same documents, questions and lengths of replies."""
    waiting: asyncio.Queue[Chat] = asyncio.Queue()
    for number in range(traffic.chats):
        chat = Chat(random.Random(f"{seed} {number}"))
        chat.write(traffic.document_tokens)
        waiting.put_nowait(chat)
    observed, timeout = Observed(), aiohttp.ClientTimeout(PATIENCE)

    async def client(session: aiohttp.ClientSession) -> None:
        while not waiting.empty():
            chat = waiting.get_nowait()
            await take_turn(session, traffic, chat, observed)
            if chat.turns < traffic.turns:
                waiting.put_nowait(chat)

    async with aiohttp.ClientSession(url, timeout=timeout, raise_for_status=True) as session:
        started = time.perf_counter()
        await asyncio.gather(*(client(session) for _ in range(traffic.at_once)))
        observed.elapsed = time.perf_counter() - started
    return observed
