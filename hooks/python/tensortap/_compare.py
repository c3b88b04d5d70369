from __future__ import annotations

import tempfile
from dataclasses import dataclass
from typing import Any

from tensortap._command import AnyPath, run


@dataclass(frozen=True)
class Culprit:
    step: int
    rank: int
    module: str
    phase: str
    name: str
    source: str
    reason: str
    cause: str
    value: str
    operator: str | None
    code: str
    defined_at: str | None
    relative_error: float
    allowed_error: float

    def __getitem__(self, key: str) -> Any:
        return vars(self)[key]


@dataclass(frozen=True)
class Comparison:
    """The answer of `tensortap compare --json`. Its keys are attributes, and can be looked up too."""

    verdict: str
    culprit: Culprit | None
    coverage: dict[str, int]
    missing: list[str]
    notes: list[str]
    evidence: str | None
    sensitivity: dict[str, float | None] | None
    ranking: list[dict[str, Any]]
    reports: list[str]

    def __getitem__(self, key: str) -> Any:
        return vars(self)[key]


def compare(target: AnyPath, golden: AnyPath, output: AnyPath | None = None) -> Comparison:
    """Says where two runs part. The files with every row are kept only if `output` names a folder for them."""
    with tempfile.TemporaryDirectory() as scratch:
        answer = run(["compare", "--json", f"--output={output or scratch}", "--", target, golden])
    culprit = answer["culprit"] and Culprit(**answer["culprit"])
    return Comparison(**{**answer, "culprit": culprit, "reports": answer["reports"] if output else []})
