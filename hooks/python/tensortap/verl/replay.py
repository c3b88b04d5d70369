"""Mock inference: which saved rollout stands in for each step's."""

from __future__ import annotations

import itertools
import random
from pathlib import Path
from typing import Any

from tensortap.verl import codec
from tensortap.verl.log import banner, logger
from tensortap.verl.settings import Settings

_LOOP_SEED = -1
_ADVICE = "Record with key_data_dump: True, and with a step_start and step_end that cover it"


def rollout_file(root: Path, step: int, index: int) -> Path:
    """A step has several rollouts under REMAX, DAPO's resampling, or more than one update between weight syncs."""
    return root / "data" / "rollouts" / f"step{step}-{index}.safetensors"


class Replay:
    def __init__(self, settings: Settings, total_steps: int) -> None:
        self._root, self._seed, self._total_steps = (
            Path(settings.mock_data_path),
            settings.mock_random_seed,
            total_steps,
        )
        self._is_checked = False
        banner(f"Mock inference enabled - loading from {self._root}, You can disable in precision_collector.yaml")
        if not rollout_file(self._root, 0, 0).parent.is_dir():
            raise ValueError(
                f"mock_data_path has no saved rollouts: {self._root}. Give the dump_path of a run that tensortap "
                "recorded with key_data_dump: True. Key data from msprobe is not a whole rollout"
            )
        if self._seed is None:
            banner("Dump real step loading mode")
            if not self._has(total_steps - 1):
                self._require(range(total_steps))
            return
        steps = self._steps_to_draw_from(settings)
        is_loop = self._seed == _LOOP_SEED
        self._sequence = list(steps) if is_loop else random.Random(self._seed).choices(steps, k=total_steps)
        banner("Dump Sequential Loop Loading Mode" if is_loop else "Dump Random Loading Mode")
        logger.warning("Sequence to be loaded:[%s]", ",".join(map(str, self._sequence)))

    def load(self, step: int, index: int) -> Any:
        if self._seed is None:
            # Only now is it known where a resumed run begins. Nothing has been trained yet.
            if not self._is_checked:
                self._require(range(step, self._total_steps))
            self._is_checked, saved = True, step
            logger.warning("Current step: %d, Loading step: %d", step, saved)
        else:
            position = step % len(self._sequence)
            saved = self._sequence[position]
            logger.warning("Current step: %d, Loading step: %d (Loop index: %d)", step, saved, position)
        if not (path := rollout_file(self._root, saved, index)).exists():
            raise ValueError(f"step {step} asks for {index + 1} rollouts, and step {saved} in {self._root} has {index}")
        return codec.decode(path)

    def _steps_to_draw_from(self, settings: Settings) -> range:
        steps = settings.span("mock_step")
        if settings.mock_step_end == -1:
            steps = range(steps.start, next(step for step in steps[1:] if not self._has(step)))
        self._require(steps)
        return steps

    def _require(self, steps: range) -> None:
        if missing := list(itertools.islice(itertools.filterfalse(self._has, steps), 10)):
            raise ValueError(
                f"mock inference needs steps {steps[0]} to {steps[-1]}, and {self._root} has no rollout of step "
                f"{', '.join(map(str, missing[:9]))}{' and more' if missing[9:] else ''}. {_ADVICE}"
            )
        for step in steps:
            codec.check(rollout_file(self._root, step, 0))

    def _has(self, step: int) -> bool:
        return rollout_file(self._root, step, 0).is_file()
