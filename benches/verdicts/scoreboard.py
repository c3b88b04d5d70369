"""Does `compare` stay quiet on healthy pairs of pretrained models, and place the faults that it claims to see?

    python benches/verdicts/scoreboard.py development|held-out|MODEL... [--level L0] [--faults 16] [--seed 0]

It downloads the models, and needs transformers, scikit-learn and pillow.
"""

from __future__ import annotations

import argparse
import collections
import contextlib
import itertools
import sys
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import tensortap
import torch
import transformers
from faults import Fault, field_faults, random_faults
from subjects import DEVELOPMENT, HELD_OUT, Batch, Subject

BF16 = torch.bfloat16


@dataclass(frozen=True)
class Setting:
    dtype: torch.dtype = torch.float32
    attention: str | None = None
    autocast: bool = False
    threads: int = 2
    updates: int = 0


CLEAN_PAIRS = {
    "bf16": (Setting(BF16), Setting()),
    "fp16": (Setting(torch.float16), Setting()),
    "autocast": (Setting(autocast=True), Setting()),
    "eager attention": (Setting(attention="eager"), Setting()),
    "eager attention in bf16": (Setting(BF16, "eager"), Setting(BF16)),
    "one thread": (Setting(threads=1), Setting()),
    "three updates": (Setting(attention="eager", threads=1, updates=3), Setting(updates=3)),
    "three updates under autocast": (Setting(autocast=True, updates=3), Setting(updates=3)),
    "three updates in bf16": (Setting(BF16, updates=3), Setting(updates=3)),
}
# Faults go into the target of these pairs, with sizes that straddle what each can see.
FAULTY_PAIRS = {"eager attention": (1e-5, 0.3), "bf16": (0.05, 1.0)}


class Bench:
    def __init__(self, subject: Subject, folder: Path, level: str) -> None:
        self._subject, self._folder, self._level = subject, folder, level
        self._dumps: dict[Setting, Path] = {}
        self._numbers = itertools.count()

    def dump(self, setting: Setting) -> Path:
        if setting not in self._dumps:
            self._dumps[setting] = self._run(*self._load(setting), setting)
        return self._dumps[setting]

    def with_faults(
        self, setting: Setting, count: int, sizes: tuple[float, float], seed: int
    ) -> Iterator[tuple[Fault, Path]]:
        model, batch = self._load(setting)
        sites = _sites(tensortap.load(self.dump(setting)))
        for fault in (*field_faults(model), *random_faults(sites, count, sizes, seed)):
            with fault.plant(model, fault):
                yield fault, self._run(model, batch, setting)

    def _load(self, setting: Setting) -> tuple[Any, Batch]:
        return self._subject.load(setting.dtype, setting.attention), self._subject.batch(setting.dtype)

    def _run(self, model: Any, batch: Batch, setting: Setting) -> Path:
        torch.set_num_threads(setting.threads)
        torch.manual_seed(0)
        path, optimizer = self._folder / str(next(self._numbers)), torch.optim.AdamW(model.parameters(), lr=2e-5)
        with tensortap.capture(model, path, level=self._level) as run:
            for _ in range(max(setting.updates, 1)):
                optimizer.zero_grad()
                with torch.autocast("cpu", BF16, enabled=setting.autocast):
                    loss = model(**batch).loss
                loss.backward()
                if setting.updates:
                    optimizer.step()
                run.step()
        return path


def _sites(dump: tensortap.Dump) -> dict[str, list[str]]:
    """The modules that are called once, by the value of theirs that a fault can go into."""
    kinds = {
        ("output", "output.0"): "output",
        ("grad_input", "output.0"): "gradient",
        ("parameter", "parameters.weight"): "weight",
    }
    modules = [record for record in dump if record.kind == "module" and record.module]
    readers = collections.Counter(
        value.storage for record in modules for value in record.values if value.role == "parameter"
    )
    repeated = {record.module for record in modules if record.name.endswith(".forward.1")}
    sites = collections.defaultdict(list)
    for record in modules:
        for value in record.values:
            is_usable = "float" in str(value.dtype) and record.module not in repeated and readers[value.storage] <= 1
            if is_usable and (kind := kinds.get((value.role, value.name))):
                sites[kind].append(record.module)
    return sites


def score(name: str, bench: Bench, options: argparse.Namespace, tally: collections.Counter[str]) -> None:
    for label, (target, golden) in CLEAN_PAIRS.items():
        clean = tensortap.compare(bench.dump(target), bench.dump(golden))
        is_quiet, limits = clean.verdict in ("identical", "within_noise"), clean.sensitivity or {}
        tally["clean pairs"] += 1
        tally["false alarms"] += not is_quiet
        print(
            f"{'quiet' if is_quiet else 'ALARM'} {name}, {label}: {clean.culprit or clean.missing or limits}",
            flush=True,
        )
        if label not in FAULTY_PAIRS:
            continue
        for fault, path in bench.with_faults(target, options.faults, FAULTY_PAIRS[label], options.seed):
            culprit, size = tensortap.compare(path, bench.dump(golden)).culprit, max(fault.sizes, default=0)
            is_placed = culprit is not None and (culprit.module, culprit.phase) == (fault.module, fault.phase)
            group = "above" if size > (limits.get(fault.phase) or 0) else "below"
            tally[f"faults {group} the sensitivity"] += 1
            tally[f"placed {group} it"] += is_placed
            tally[f"misplaced {group} it"] += culprit is not None and not is_placed
            outcome = (
                "placed" if is_placed else f"MISPLACED at {culprit.module} {culprit.phase}" if culprit else "unseen"
            )
            print(f"  {outcome} ({group}): {fault.label} in {fault.module}, {size:.1e}", flush=True)


def main() -> int:
    subjects = {**DEVELOPMENT, **HELD_OUT}
    groups = {"development": list(DEVELOPMENT), "held-out": list(HELD_OUT)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="+", choices=[*groups, *subjects])
    parser.add_argument("--level", default="L0")
    parser.add_argument("--faults", type=int, default=16, help="random ones, for each model and precision")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--keep", type=Path, help="an existing folder in which to leave the dumps")
    options = parser.parse_args()
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()

    tally: collections.Counter[str] = collections.Counter()
    for name in (name for choice in options.models for name in groups.get(choice, [choice])):
        with contextlib.nullcontext(options.keep) if options.keep else tempfile.TemporaryDirectory() as folder:
            score(name, Bench(subjects[name], Path(folder, name), options.level), options, tally)
    print(dict(tally))
    return int(tally["false alarms"] > 0 or tally["placed above it"] < 0.95 * tally["faults above the sensitivity"])


if __name__ == "__main__":
    sys.exit(main())
