#!/usr/bin/env python3
"""Reports what has changed, between two releases of vLLM, in the parts that kvrack relies on.

Each release is a version such as 0.36.0, which is downloaded with pip, or a folder `vllm`.
It lists what was removed from, added to and changed in every class that kvrack uses, and marks
with `*` the names that kvrack itself needs. The status is 1 if kvrack would refuse the new release.
"""

import argparse
import ast
import difflib
import importlib.util
import subprocess
import sys
import tempfile
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any


def load_api() -> Any:
    """By its path, since importing it from the package would need the compiled module."""
    path = Path(__file__).parents[1] / "python/kvrack/vllm/_api.py"
    spec = importlib.util.spec_from_file_location("api", path)
    assert spec is not None and spec.loader is not None
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


api = load_api()
# In these, a new name may be a hook or a setting that kvrack should heed.
WATCHED_FOR_ADDITIONS = ("/kv_connector/v1/", "kv_cache_interface", ".Params", "multimodal/inputs")
# In these, it may be a new way to change the weights or to give up the cache.
WORDS = ("weight", "lora", "reset", "sleep", "wake", "release", "discard")


def fetch(release: str, scratch: Path) -> Path:
    if (folder := Path(release)).is_dir():
        if not (folder / "v1").is_dir():
            sys.exit(f"{release} is not vLLM's package; give the folder that is named vllm")
        return folder
    pip = [sys.executable, "-m", "pip", "download", "--quiet", "--no-deps", "--only-binary=:all:"]
    if subprocess.run([*pip, "--dest", str(scratch), f"vllm=={release}"]).returncode:
        sys.exit(f"{release} is no folder, and pip could not download that version of vLLM")
    with zipfile.ZipFile(next(scratch.glob("*.whl"))) as wheel:
        wheel.extractall(scratch, [name for name in wheel.namelist() if name.endswith(".py")])
    return scratch / "vllm"


def definitions(package: Path, place: str) -> dict[str, ast.AST]:
    """What a file or a class defines, with the attributes that its constructor sets."""
    file, _, classes = place.partition(":")
    path = package / file
    found = members(ast.parse(path.read_bytes() if path.exists() else "").body)
    for name in filter(None, classes.split(".")):
        owner = found.get(name)
        found = members(owner.body) if isinstance(owner, ast.ClassDef) else {}
    for node in ast.walk(found.get("__init__", ast.Pass())):
        if isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store):
            found.setdefault(node.attr, node)
    return found


def members(statements: list[ast.stmt]) -> dict[str, ast.AST]:
    found: dict[str, ast.AST] = {}
    for node in statements:
        match node:
            case ast.ClassDef() | ast.FunctionDef() | ast.AsyncFunctionDef():
                found[node.name] = node
            case ast.AnnAssign(target=ast.Name(name)) | ast.Assign(targets=[ast.Name(name)]):
                found[name] = node
    return found


def declaration(node: ast.AST) -> str:
    match node:
        case ast.FunctionDef() | ast.AsyncFunctionDef():
            returns = f" -> {ast.unparse(node.returns)}" if node.returns else ""
            return f"{node.name}({ast.unparse(node.args)}){returns}"
        case ast.ClassDef():
            return f"class {node.name}"
    return ast.unparse(node)


def body(node: ast.AST) -> list[str]:
    """Without its docstring, comments and layout."""
    if not isinstance(node, ast.FunctionDef):
        return []
    statements = node.body[1:] if ast.get_docstring(node) else node.body
    return "\n".join(map(ast.unparse, statements)).splitlines()


def changes(old: Path, new: Path, shows_bodies: bool) -> Iterator[str]:
    needed: dict[str, set[str]] = {}
    for table in api.TABLES:
        for place, names in table.items():
            needed.setdefault(place, set()).update(names.split())
    for place, names in sorted(needed.items()):
        before, after = definitions(old, place), definitions(new, place)
        is_watched = any(part in place for part in WATCHED_FOR_ADDITIONS)
        is_engine = place.endswith((":Worker", ":EngineCore"))
        for name in sorted(before.keys() | after.keys()):
            if not (name in names or is_watched or (is_engine and any(w in name for w in WORDS))):
                continue
            mark, title = "*" if name in names else " ", api.full_name(place, name)
            if name not in after:
                yield f"{mark} removed  {title}"
            elif name not in before:
                yield f"{mark} added    {title}"
            elif (was := declaration(before[name])) != (now := declaration(after[name])):
                yield f"{mark} changed  {title}\n      was {was}\n      now {now}"
            elif name in names and body(before[name]) != body(after[name]):
                yield f"{mark} new body {title}"
                lines = difflib.unified_diff(body(before[name]), body(after[name]), lineterm="")
                yield from (f"      {line}" for line in list(lines)[2:] if shows_bodies)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("old", help="the release that kvrack serves")
    parser.add_argument("new", help="the release to take up")
    parser.add_argument("--bodies", action="store_true", help="also show how new bodies differ")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        old = fetch(arguments.old, Path(scratch, "old"))
        new = fetch(arguments.new, Path(scratch, "new"))
        lines, missing = list(changes(old, new, arguments.bodies)), api.missing(new)
    print("\n".join(lines) or "Nothing that kvrack relies on has changed.")
    if missing:
        print(f"\nkvrack would refuse {arguments.new}, which lacks:", *missing, sep="\n  ")
    return int(bool(missing))


if __name__ == "__main__":
    sys.exit(main())
