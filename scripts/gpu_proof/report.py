"""What the parts have found, as JSON and as Markdown."""

import json
from pathlib import Path
from typing import Any

from gpu_proof.parts import PARTS, Part

Row = dict[str, Any]


class PartReport:
    """One part's rows. Each is on disk at once, so it outlasts a crash of the part."""

    def __init__(self, folder: Path) -> None:
        self._file = folder / "rows.json"
        self.rows: list[Row] = json.loads(self._file.read_text()) if self._file.exists() else []

    def check(self, name: str, holds: bool, detail: str, **numbers: float) -> None:
        self._add(name, "passed" if holds else "failed", detail, numbers)

    def skip(self, name: str, reason: str) -> None:
        self._add(name, "skipped", reason, {})

    def figure(self, name: str, detail: str, **numbers: float) -> None:
        """Something that is only reported."""
        self._add(name, "", detail, numbers)

    def target(self, name: str, holds: bool | None, detail: str, **numbers: float) -> None:
        """A timing that has a target, or with `None`, one of a rehearsal. A miss fails no part."""
        if holds is None:
            self.figure(name, f"{detail}; not judged in a rehearsal", **numbers)
        else:
            self._add(name, "passed" if holds else "short", detail, numbers)

    def _add(self, name: str, result: str, detail: str, numbers: dict[str, float]) -> None:
        self.rows.append({"name": name, "result": result, "detail": detail, "numbers": numbers})
        print(f"{result:8}{name}: {detail}", flush=True)
        draft = self._file.with_suffix(".part")
        draft.write_text(json.dumps(self.rows))
        draft.replace(self._file)


class Report:
    """The whole run. Both of its files are written anew as each part ends."""

    def __init__(self, folder: Path, is_rehearsal: bool, wanted_parts: int) -> None:
        self._folder, self._is_rehearsal, self._wanted_parts = folder, is_rehearsal, wanted_parts
        self._parts: list[dict[str, Any]] = []
        self._write()

    @property
    def has_passed(self) -> bool:
        return sum(part["passed"] for part in self._parts) == self._wanted_parts

    def add(self, part: Part, report: PartReport, seconds: float) -> None:
        results = {row["result"] for row in report.rows}
        self._parts.append(
            {
                "name": part.name,
                "title": part.title,
                "passed": "passed" in results and "failed" not in results,
                "seconds": round(seconds, 1),
                "rows": report.rows,
            }
        )
        self._write()

    def markdown(self) -> str:
        lines = [self._summary(), "", "| Part | What | Result | Found |", "|---|---|---|---|"]
        for part in self._parts:
            for number, row in enumerate(part["rows"]):
                cells = ["" if number else part["title"], row["name"], row["result"], row["detail"]]
                lines.append(f"| {' | '.join(map(_cell, cells))} |")
        return "\n".join(lines) + "\n"

    def _summary(self) -> str:
        passed = sum(part["passed"] for part in self._parts)
        text = f"{passed} of the {len(PARTS)} parts passed"
        if failed := len(self._parts) - passed:
            text += f", and {failed} failed"
        if left_out := len(PARTS) - len(self._parts):
            text += f"; {left_out} did not run"
        if short := sum(row["result"] == "short" for it in self._parts for row in it["rows"]):
            text += f"; {short} of the timings fell short of their targets"
        if self._is_rehearsal:
            return f"This is a rehearsal on host memory, and shows nothing about a GPU. {text}."
        return f"{text}."

    def _write(self) -> None:
        report = {"rehearsal": self._is_rehearsal, "passed": self.has_passed, "parts": self._parts}
        (self._folder / "report.json").write_text(json.dumps(report, indent=2) + "\n")
        (self._folder / "report.md").write_text(self.markdown(), encoding="utf-8")


def _cell(text: str) -> str:
    return " ".join(text.split()).replace("|", "\\|").replace("<", "&lt;")
