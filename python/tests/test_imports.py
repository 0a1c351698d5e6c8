"""No source files import each other in a circle.

A file imports another if it names an item that the other defines, however many re-exports lie
between them. Declaring a module, re-exporting an item, test code and comments do not count.

`python python/tests/test_imports.py [FOLDER...]` prints the circles in any folders.
"""

import ast
import re
import sys
from collections import defaultdict, deque
from dataclasses import dataclass, field
from pathlib import Path

ROOT = Path(__file__).parents[2]
NOT_SOURCE = {"tests", "target", "fuzz", "__pycache__"}

RUST_TOKEN = re.compile(
    r"""//[^\n]* | /\*.*?\*/
    | [bc]?r(\#*)".*?"\1 | [bc]?"(?:\\.|[^"\\])*" | b?'(?:\\.[^']*|[^'\\])'
    | (?P<kept> \w+ | :: | \S )""",
    re.VERBOSE | re.DOTALL,
)
RUST_ITEMS = {"const", "enum", "fn", "static", "struct", "trait", "type", "union"}
CLOSERS = {"(": ")", "[": "]", "{": "}"}


@dataclass(eq=False)
class Module:
    """The names of one module of either language."""

    file: Path
    parent: "Module | None" = None
    children: dict = field(default_factory=dict)
    defined: set = field(default_factory=set)
    # The path behind each imported name, and those of the modules whose every name is imported.
    imported: dict = field(default_factory=dict)
    globs: list = field(default_factory=list)
    # Every path that its code names.
    named: set = field(default_factory=set)

    def root(self):
        return self.parent.root() if self.parent else self

    def walk(self):
        yield self
        for child in self.children.values():
            yield from child.walk()

    def resolve(self, path, seen=frozenset()):
        """The module that `path` names, or the file that defines its item, or None if foreign."""
        found = self
        for position, name in enumerate(path):
            is_last = position == len(path) - 1
            module, found = found, found.look_up(name, is_last, seen)
            if found is None and position > 0 and name not in module.imported:
                # A macro has made it.
                return module.file
            if not isinstance(found, Module):
                break
        return found

    def look_up(self, name, is_last, seen):
        keywords = {"crate": self.root(), "super": self.parent, "self": self}
        if name in keywords:
            return keywords[name]
        # A function may share its name with a module.
        is_item = name in self.defined or name in self.imported
        if name in self.children and not (is_last and is_item):
            return self.children[name]
        if name in self.defined:
            return self.file
        if (self, name) in seen:
            return self.children.get(name)
        seen |= {(self, name)}
        if name in self.imported:
            return self.resolve(self.imported[name], seen)
        for glob in self.globs:
            source = self.resolve(glob, seen)
            if isinstance(source, Module) and (found := source.look_up(name, is_last, seen)):
                return found
        return None


def closing(tokens, start):
    """Where the bracket at `start` closes."""
    depth = 0
    for at in range(start, len(tokens)):
        depth += (tokens[at] in CLOSERS) - (tokens[at] in CLOSERS.values())
        if depth == 0:
            return at
    raise ValueError("a bracket is never closed")


def without_tests(tokens):
    """Leaves out each item, field or statement under `#[cfg(test)]`."""
    kept, at = [], 0
    while at < len(tokens):
        if tokens[at] != "#" or not re.match(
            r"#\[cfg\((all\()?test\b", "".join(tokens[at : at + 8])
        ):
            kept.append(tokens[at])
            at += 1
            continue
        is_item = False
        while tokens[at] not in (";", "{", "}") and (is_item or tokens[at] != ","):
            is_item |= tokens[at] in RUST_ITEMS or tokens[at] == "impl"
            at = closing(tokens, at) + 1 if tokens[at] in CLOSERS else at + 1
        if tokens[at] != "}":
            at = closing(tokens, at) + 1
    return kept


def use_tree(tokens, prefix=()):
    """Each name that the tokens of a `use` bind, with its path. A glob's name is `*`."""
    path, alias, at = prefix, None, 0
    tokens = [*tokens, ","]
    while at < len(tokens):
        token = tokens[at]
        if token == "{":
            end = closing(tokens, at)
            yield from use_tree(tokens[at + 1 : end], path)
            path, at = prefix, end
        elif token == "as":
            alias, at = tokens[at + 1], at + 1
        elif token == ",":
            if path != prefix:
                path = path[:-1] if path[-1] == "self" else path
                yield alias or path[-1], path
            path, alias = prefix, None
        elif token != "::":
            path += (token,)
        at += 1


def read_rust(module, folder, tokens=None):
    """Fills in `module` and its children, whose files are in `folder`."""
    if tokens is None:
        matches = RUST_TOKEN.finditer(module.file.read_text())
        tokens = without_tests([match["kept"] for match in matches if match["kept"]])
    at = depth = 0
    while at < len(tokens):
        token, before = tokens[at], tokens[at - 1] if at else ""
        after = tokens[at + 1] if at + 1 < len(tokens) else ""
        if token == "use" and after != "<":
            end = tokens.index(";", at)
            is_export = before in ("pub", ")")
            for name, path in use_tree(tokens[at + 1 : end]):
                if name == "*":
                    module.globs.append(path[:-1])
                    continue
                module.imported.setdefault(name, path)
                # A trait is used without its name.
                if not is_export:
                    module.named.add(path)
            at = end
        elif token == "mod" and tokens[at + 2] == "{":
            end = closing(tokens, at + 2)
            module.children[after] = child = Module(module.file, module)
            read_rust(child, folder / after, tokens[at + 3 : end])
            at = end
        elif token == "mod":
            for file in (folder / f"{after}.rs", folder / after / "mod.rs"):
                if file.is_file():
                    module.children[after] = child = Module(file, module)
                    read_rust(child, folder / after)
            at += 1
        elif token.isidentifier() and before not in (".", "::"):
            if depth == 0 and token in RUST_ITEMS and before != "'":
                module.defined.add(after)
            if token == "macro_rules":
                module.defined.add(tokens[at + 2])
            path = [token]
            while tokens[at + 1 : at + 2] == ["::"] and tokens[at + 2].isidentifier():
                path.append(tokens[at + 2])
                at += 2
            # Alone, the name of a child module is a variable.
            if len(path) > 1 or token not in module.children or after == "(":
                module.named.add(tuple(path))
        else:
            depth += (token in CLOSERS) - (token in CLOSERS.values())
        at += 1
    return module


def dotted(node):
    """The path of `a.b.c`, or None for any other expression."""
    if isinstance(node, ast.Name):
        return (node.id,)
    if isinstance(node, ast.Attribute) and (owner := dotted(node.value)):
        return (*owner, node.attr)
    return None


def read_python(module):
    """Imports inside functions and those for type checkers count like any other."""
    tree = ast.parse(module.file.read_text())
    is_package = module.file.name == "__init__.py"
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            for alias in node.names:
                path = tuple(alias.name.split("."))
                name, path = (alias.asname, path) if alias.asname else (path[0], path[:1])
                module.imported[name] = ("crate", *path)
        elif isinstance(node, ast.ImportFrom):
            source = ("self", *["super"] * (node.level - is_package)) if node.level else ("crate",)
            source += tuple(node.module.split(".")) if node.module else ()
            for alias in node.names:
                if alias.name == "*":
                    module.globs.append(source)
                else:
                    module.imported[alias.asname or alias.name] = (*source, alias.name)
        elif path := dotted(node):
            module.named.add(path)
    for node in tree.body:
        targets = getattr(node, "targets", [getattr(node, "target", node)])
        module.defined.update(getattr(it, "name", getattr(it, "id", None)) for it in targets)
    # Only what is imported can lead to another file.
    if not module.globs:
        module.named = {path for path in module.named if path[0] in module.imported}


def python_package(folder, parent=None):
    package = Module(folder / "__init__.py", parent)
    if package.file.is_file():
        read_python(package)
    for path in sorted(folder.iterdir()):
        if (path / "__init__.py").is_file():
            package.children[path.name] = python_package(path, package)
        elif path.suffix == ".py" and path != package.file:
            package.children[path.stem] = Module(path, package)
            read_python(package.children[path.stem])
    return package


def roots(folder):
    """The top module of each crate, and each folder that Python imports from, under `folder`."""
    if (folder / "Cargo.toml").is_file():
        for file in (folder / "src/lib.rs", folder / "src/main.rs"):
            if file.is_file():
                yield read_rust(Module(file), file.parent)
    if not (folder / "__init__.py").is_file():
        yield python_package(folder)
    for path in sorted(folder.iterdir()):
        if path.is_dir() and path.name not in NOT_SOURCE and not path.name.startswith("."):
            yield from roots(path)


def imports(folder):
    """For each file, the files that it imports, each with the items that it names there."""
    graph = defaultdict(lambda: defaultdict(set))
    for module in (module for root in roots(folder) for module in root.walk()):
        for path in module.named:
            file = module.resolve(path)
            if isinstance(file, Path) and file != module.file:
                graph[module.file][file].add(path[-1])
    return graph


def shortest_circle(graph, start):
    ways, seen = deque([[start]]), set()
    while ways:
        way = ways.popleft()
        for file in sorted(graph.get(way[-1], ())):
            if file == start:
                return way
            if file not in seen:
                seen.add(file)
                ways.append([*way, file])
    return None


def circles(folder):
    """The shortest circle through each file that is in one, as text."""
    graph, found = imports(folder), {}
    for way in filter(None, (shortest_circle(graph, file) for file in sorted(graph))):
        steps = [
            f"{file.relative_to(folder)} ({', '.join(sorted(graph[file][imported]))})"
            for file, imported in zip(way, [*way[1:], way[0]], strict=True)
        ]
        found.setdefault(frozenset(way), " -> ".join([*steps, str(way[0].relative_to(folder))]))
    return list(found.values())


def plant(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    return circles(folder)


def test_no_files_import_each_other_in_a_circle():
    graph = imports(ROOT)
    assert ROOT / "core/backend/src/key.rs" in graph[ROOT / "core/backend/src/backend.rs"]
    assert any(file.suffix == ".py" for file in graph)
    found = circles(ROOT)
    assert not found, "\n".join(["each file names these items of the next:", *found])


def test_a_planted_circle_is_found_through_re_exports_and_globs(tmp_path):
    files = {
        "Cargo.toml": "",
        "src/lib.rs": "mod a; mod b; mod c; pub use a::A as Renamed; pub use c::*;",
        "src/a.rs": "use super::{b::{self}}; pub struct A; fn f() { b::make(); }",
        "src/b.rs": "pub fn make() -> crate::C { todo!() }",
        "src/c.rs": "use crate::Renamed; pub struct C(Renamed);",
    }
    circle = "src/a.rs (make) -> src/b.rs (C) -> src/c.rs (Renamed) -> src/a.rs"
    assert plant(tmp_path, files) == [circle]


def test_a_parent_and_its_child_can_make_a_circle(tmp_path):
    files = {
        "Cargo.toml": "",
        "src/lib.rs": "mod a;",
        "src/a/mod.rs": "mod child; struct Shared; fn run() { child::help() }",
        "src/a/child.rs": "use super::Shared; pub fn help() {}",
    }
    assert plant(tmp_path, files) == [
        "src/a/child.rs (Shared) -> src/a/mod.rs (help) -> src/a/child.rs"
    ]


def test_re_exports_tests_and_comments_make_no_circle(tmp_path):
    files = {
        "Cargo.toml": "",
        "src/lib.rs": "mod a; mod b; pub use a::A; pub struct Top;",
        "src/a.rs": "use crate::{Top, b::B}; pub struct A(Top, B);",
        "src/b.rs": """
            /// See [`crate::A`].
            pub struct B;
            const TEXT: (&str, char) = ("crate::A", '"');
            #[cfg(test)]
            mod tests { use crate::A; }
        """,
    }
    assert plant(tmp_path, files) == []


def test_a_planted_circle_is_found_in_python(tmp_path):
    files = {
        "pack/__init__.py": "from .a import A\nfrom .c import C\nTOP = 1",
        "pack/a.py": "from . import b\nclass A: made = b.make()",
        "pack/b.py": "def make():\n import pack\n return pack.A",
        "pack/c.py": "from pack import TOP\nC = TOP",
    }
    assert plant(tmp_path, files) == ["pack/a.py (make) -> pack/b.py (A) -> pack/a.py"]


if __name__ == "__main__":
    lines = [line for folder in sys.argv[1:] or [ROOT] for line in circles(Path(folder))]
    print("\n".join(lines) or "no circles")
    sys.exit(bool(lines))
