"""The cases, and the command line."""

import argparse
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

MIB, GIB = 1 << 20, 1 << 30
CHUNK_TOKENS = 256
# vLLM's block on the CPU.
VLLM_BLOCK_TOKENS = 128
MOST_CHATS = 96


@dataclass(frozen=True)
class Case:
    summary: str
    # As `module.function`, so that only the case's own process imports what it needs.
    entry: str
    rounds: int
    # Whether malloc gives big blocks back depends on a process's luck, and makes two equal engines
    # differ by a tenth. Keeping them also spares LMCache the page faults of its temporary tensors.
    keeps_memory: bool = False
    # Mooncake's clients listen on every address.
    has_own_network: bool = False


CASES = {
    "paged": Case("paged memory to RAM and back", "paged.run", 9, keeps_memory=True),
    "disk": Case("write and flush, and cold read", "disk.run", 7),
    "network": Case(
        "a load from another process, over TCP", "network.run", 9, has_own_network=True
    ),
    "lookup": Case("a prompt of 128k tokens that all hit", "lookup.run", 25),
    "index": Case("RAM for each entry", "index.run", 2),
    "start": Case("starting a server", "start.run", 5),
    "ttft-ram": Case("vLLM's first token, from RAM", "ttft.from_ram", 7, keeps_memory=True),
    "ttft-disk": Case("vLLM's first token, from disk", "ttft.from_disk", 7, keeps_memory=True),
    "ttft-miss": Case("vLLM's first token, on a miss", "ttft.on_a_miss", 4, keeps_memory=True),
    "load": Case("many chats at once through vllm serve", "load.with_hits", 11, keeps_memory=True),
    "load-miss": Case("the same, when nothing hits", "load.with_misses", 41, keeps_memory=True),
}


@dataclass(frozen=True)
class Settings:
    cases: list[str]
    rounds: int | None
    json: bool
    dir: Path
    mib: int
    entries: int
    tokens: int
    chats: int
    model: str
    wheel: Path | None
    module: Path | None
    plot: Path | None


def multiple_of(step: int) -> Callable[[str], int]:
    def number(text: str) -> int:
        if int(text) < 1:
            raise argparse.ArgumentTypeError(f"{text} is less than 1")
        if int(text) % step:
            raise argparse.ArgumentTypeError(f"{text} is not a multiple of {step}")
        return int(text)

    return number


def parse(arguments: list[str] | None = None) -> Settings:
    cases = [f"  {name:11}{case.summary} ({case.rounds} rounds)" for name, case in CASES.items()]
    parser = argparse.ArgumentParser(
        "scripts/bench-peers",
        description="Runs kvrack and its peers in turns. A ratio above 1 means kvrack is ahead.",
        epilog="\n".join(["cases:", *cases]),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )

    def option(name: str, kind: Callable[[str], object], default: object, meaning: str) -> None:
        shown = "" if default is None else f" ({default})"
        parser.add_argument(name, type=kind, default=default, help=meaning + shown)

    parser.add_argument("cases", metavar="CASE", nargs="*", help="all, if none is given")
    parser.add_argument("--json", action="store_true", help="print JSON at the end")
    option("--rounds", multiple_of(1), None, "in place of each case's own number")
    option("--wheel", Path, None, "a wheel of kvrack, in place of building one")
    option("--module", Path, None, "a built lib_native.so, to run this checkout's package with")
    option("--plot", Path, None, "an SVG file to draw the figures of load in")
    option("--dir", Path, tempfile.gettempdir(), "a folder on the disk to measure")
    option("--mib", multiple_of(32), 512, "MiB in a round of paged, disk and network")
    option("--entries", multiple_of(512), 1 << 18, "entries in index")
    option("--tokens", multiple_of(1), 6000, "the prompt's length in ttft")
    option("--chats", multiple_of(8), 40, "the chats in a round of load and load-miss")
    option("--model", str, "HuggingFaceTB/SmolLM2-135M-Instruct", "the model in ttft")
    given = parser.parse_intermixed_args(arguments)

    if unknown := [name for name in given.cases if name not in CASES]:
        parser.error(f"there is no case {unknown[0]}; give any of {', '.join(CASES)}")
    if not given.dir.is_dir():
        parser.error(f"--dir: {given.dir} is not a folder")
    if given.wheel and not (given.wheel.suffix == ".whl" and given.wheel.is_file()):
        parser.error(f"--wheel: {given.wheel} is not a .whl file")
    if given.module and not given.module.is_file():
        parser.error(f"--module: {given.module} is not a file")
    if given.module and given.wheel:
        parser.error("give --module or --wheel, not both")
    if given.tokens <= CHUNK_TOKENS or not 0 < given.tokens % CHUNK_TOKENS <= VLLM_BLOCK_TOKENS:
        parser.error(
            f"--tokens: give 1 to {VLLM_BLOCK_TOKENS} more than a multiple of {CHUNK_TOKENS}, "
            "such as 800, so that every cache hits the same tokens"
        )
    given.cases = given.cases or list(CASES)
    if given.chats > MOST_CHATS:
        parser.error(f"--chats: give at most {MOST_CHATS}, so that they fit in every cache")
    if given.plot and "load" not in given.cases:
        parser.error("--plot draws the case load; name that too")
    if given.plot and (given.plot.is_dir() or not given.plot.parent.is_dir()):
        parser.error(f"--plot: {given.plot} is not a file in a folder that exists")
    return Settings(**vars(given))
