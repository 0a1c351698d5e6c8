"""The manual's links lead somewhere, and its commands name flags and files that exist."""

import functools
import re
import subprocess
from pathlib import Path

from rig import COMMAND, PATIENCE

ROOT = Path(__file__).parents[2]
MANUAL = sorted((ROOT / "docs").glob("*.md"))
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *MANUAL]
BLOCK = re.compile(r"^```(\w*)\n(.*?)^```", re.DOTALL | re.MULTILINE)
SPAN = re.compile(r"`([^`]+)`")
CALL = re.compile(
    r"(?:^|[|;] |sudo |release/|-- )kvrack ((?:plugin )?[a-z][a-z-]*)( [^|;#>\n]*|$)", re.MULTILINE
)
CHECKOUT_FILE = re.compile(r"(?<![\w/.-])(?:scripts|examples|charts)/[\w./-]*\w")


def prose(page):
    return BLOCK.sub("", page.read_text())


def anchors(page):
    """The anchors that GitHub gives the page's headings."""
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", it.lower()).replace(" ", "-") for it in headings}


def links(page):
    return [it for it in re.findall(r"\]\(([^)\s]+)\)", prose(page)) if "://" not in it]


def broken_links(page):
    for link in links(page):
        name, _, anchor = link.partition("#")
        target = page.parent / name if name else page
        if not target.exists() or (anchor and anchor not in anchors(target)):
            yield link


@functools.cache
def flags_of(subcommand):
    """None if there is no such subcommand."""
    command = [*COMMAND, *subcommand.split(), "--help"]
    result = subprocess.run(command, capture_output=True, text=True, timeout=PATIENCE)
    return None if result.returncode else set(re.findall(r"--[a-z-]+", result.stdout))


def broken_commands(page):
    blocks = [code for language, code in BLOCK.findall(page.read_text()) if language == "sh"]
    spans = [" ".join(it.split()) for it in SPAN.findall(prose(page))]
    # Without a flag, a span that starts with "kvrack" may be a line of a log.
    spans = [it for it in spans if " --" in it or not it.startswith("kvrack ")]
    for code in blocks + spans:
        for subcommand, arguments in CALL.findall(code.replace("\\\n", " ")):
            known = flags_of(subcommand)
            if known is None or not known.issuperset(re.findall(r" (--[a-z-]+)", arguments)):
                yield f"kvrack {subcommand}{arguments}".strip()
        yield from (it for it in CHECKOUT_FILE.findall(code) if not (ROOT / it).exists())


def test_every_link_leads_to_a_file_and_a_heading():
    assert [(page.name, it) for page in PAGES for it in broken_links(page)] == []


def test_the_index_lists_every_page():
    listed = {"README.md", *links(ROOT / "docs/README.md")}
    assert [page.name for page in MANUAL if page.name not in listed] == []


def test_commands_name_flags_and_files_that_exist():
    pages = [ROOT / "README.md", *MANUAL]
    assert [(page.name, it) for page in pages for it in broken_commands(page)] == []


def test_planted_mistakes_are_found(tmp_path):
    page = tmp_path / "page.md"
    page.write_text(
        "# A `title`\n[a](#a-title) [b](#other) [c](gone.md) `kvrack evict --all` `kvrack is up`\n"
        "```sh\nkvrack serve --http 0 \\\n  --fast\nscripts/test; scripts/gone\n```\n"
    )
    assert list(broken_links(page)) == ["#other", "gone.md"]
    found = [" ".join(it.split()) for it in broken_commands(page)]
    assert found == ["kvrack serve --http 0 --fast", "scripts/gone", "kvrack evict --all"]
