#!/usr/bin/env python3
"""Prints the licences of all crates that the given packages are built from, each text once."""

import argparse
import json
import re
import subprocess
from collections import defaultdict
from pathlib import Path
from typing import Any

LICENCE_FILE = re.compile(r"(un)?licen[cs]e|copying|copyright|notice", re.IGNORECASE)
RULE = "=" * 100
INTRODUCTION = """\
kvrack is built from the crates below, all unchanged, and from Rust's standard library (MIT OR
Apache-2.0). Each crate's source is in its repository, and `cargo info NAME@VERSION` downloads it.
Their licence files follow the list. A crate that has none is under its licence's standard text.
"""


def cargo(*arguments: str) -> str:
    return subprocess.check_output(["cargo", *arguments, "--locked"], text=True)


def third_party(packages: list[str]) -> list[dict[str, Any]]:
    # `cargo metadata` resolves features for the whole workspace, and so lists too much.
    selection = [f"--package={package}" for package in packages]
    tree = cargo("tree", "--edges=normal", "--prefix=none", "--format={p}", *selection)
    used = {tuple(line.split()[:2]) for line in tree.splitlines()}
    crates = json.loads(cargo("metadata", "--format-version=1", "--all-features"))["packages"]
    return [it for it in crates if it["source"] and (it["name"], f"v{it['version']}") in used]


def licence_texts(crate: dict[str, Any]) -> set[str]:
    """Those of the code that it bundles too."""
    folder = Path(crate["manifest_path"]).parent
    files = (file for file in folder.rglob("*") if LICENCE_FILE.match(file.name) and file.is_file())
    return {file.read_text("utf-8", "replace").strip("\n") for file in files}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("packages", nargs="+", help="packages of the workspace")
    crates = third_party(parser.parse_args().packages)

    print(INTRODUCTION)
    holders = defaultdict(list)
    for crate in crates:
        name = f"{crate['name']} {crate['version']}"
        print(f"{name}: {crate['license']}")
        for detail in filter(None, [crate["repository"], ", ".join(crate["authors"])]):
            print(f"    {detail}")
        for text in sorted(licence_texts(crate)):
            holders[text].append(name)
    for text, names in holders.items():
        print("", RULE, *names, RULE, "", text, sep="\n")


if __name__ == "__main__":
    main()
