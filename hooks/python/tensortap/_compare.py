from __future__ import annotations

import json
import os
import tempfile
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Union

from tensortap._command import AnyPath, run

# A YAML file, or what it would hold.
NameMapping = Union[AnyPath, Mapping[str, Any]]
# Such as 3, "0,5-7", range(8) or [0, "5-7"].
Numbers = Union[int, str, Iterable[Union[int, str]]]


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
    # Only if the runs were matched token by token.
    token: dict[str, int | None] | None = None
    # Only in a verl collector's dump.
    stage: str | None = None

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
    page: str | None = None
    # Only for a verl collector's dump: each stage's verdict, and the first key data with other bits.
    stages: dict[str, str] | None = None
    first_difference: dict[str, Any] | None = None
    # Only if a side is an ATB model.
    layer_types: list[dict[str, str]] | None = None
    unpaired: dict[str, list[str]] | None = None

    def __getitem__(self, key: str) -> Any:
        return vars(self)[key]


def compare(
    target: AnyPath,
    golden: AnyPath,
    output: AnyPath | None = None,
    *,
    noise: AnyPath | None = None,
    xlsx: bool = False,
    step: Numbers | None = None,
    rank: Numbers | None = None,
    data_mapping: NameMapping | None = None,
    cell_mapping: NameMapping | None = None,
    layer_mapping: NameMapping | None = None,
    layout_mapping: NameMapping | None = None,
) -> Comparison:
    """Says where two runs part. The page and the files with every row are written only if `output` names a folder."""
    if xlsx and output is None:
        raise ValueError("xlsx=True needs an output folder")
    flags = ["--no-rows" if output is None else f"--output={os.fspath(output)}", *["--xlsx"] * xlsx]
    flags += [
        f"--{name}={_spelled(numbers)}" for name, numbers in [("step", step), ("rank", rank)] if numbers is not None
    ]
    flags += [] if noise is None else [f"--noise={os.fspath(noise)}"]
    mappings = {"data_mapping": data_mapping, "cell_mapping": cell_mapping, "layer_mapping": layer_mapping}
    return run_comparison(target, golden, flags, {**mappings, "layout_mapping": layout_mapping})


def run_comparison(
    target: AnyPath, golden: AnyPath, flags: Iterable[str], mappings: Mapping[str, NameMapping | None]
) -> Comparison:
    """`mappings` is keyed by flag."""
    with tempfile.TemporaryDirectory() as scratch:
        files = [f"--{flag}={_file(given, Path(scratch, flag))}" for flag, given in mappings.items() if given]
        answer = run(["compare", "--json", *flags, *files, "--", target, golden])
    return Comparison(**{**answer, "culprit": answer["culprit"] and Culprit(**answer["culprit"])})


def _spelled(numbers: Numbers) -> str:
    return str(numbers) if isinstance(numbers, (int, str)) else ",".join(map(str, numbers))


def _file(mapping: NameMapping, spare: Path) -> str:
    if not isinstance(mapping, Mapping):
        return os.fspath(mapping)
    # JSON is YAML too.
    spare.write_text(json.dumps(dict(mapping), ensure_ascii=False, indent=1), encoding="utf-8")
    return str(spare)
