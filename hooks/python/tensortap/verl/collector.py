"""One run's collecting, in the trainer's process. `padded.py` and `queued.py` tell it what the trainer is doing."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any, Callable

from omegaconf import OmegaConf

from tensortap.core.files import write_private
from tensortap.core.key_data import KeyData
from tensortap.verl import codec
from tensortap.verl.layers import Order
from tensortap.verl.log import alarm, banner, logger
from tensortap.verl.remote import Replicas, Workers
from tensortap.verl.replay import Replay, rollout_file
from tensortap.verl.root import Root
from tensortap.verl.settings import GENERATE, SWITCHES, Settings

# When one worker has raised, the others may wait in a collective for ever, and the run must still be able to fail.
_TIMEOUT_AFTER_FAILURE_S = 10.0


class Collector:
    """Wrong settings and missing rollouts stop the run before it trains. A failure to record never does."""

    def __init__(self, settings: Settings, trainer: Any) -> None:
        self._settings, self._trainer = settings, trainer
        self._root = Root(settings)
        self._replay = Replay(settings, _total_steps(trainer)) if settings.enable_mock_inference else None
        self._key_data = KeyData(self._root.path, rank=0) if settings.key_data_dump else None
        self._step, self._rollouts, self._was_selected = -1, 0, False
        # The latest order of each stage that has begun, and where it went.
        self._stages: dict[str, tuple[Order, Workers | Replicas]] = {}
        self._is_writing = settings.configurations_dump or settings.key_data_dump or any(map(settings.dumps, SWITCHES))
        if self._is_writing:
            logger.warning("The collector writes to %s", self._root.path)
            with self.guard("the run's folder"):
                self._root.begin()
                if settings.configurations_dump:
                    self._root.write_configurations(OmegaConf.to_container(trainer.config, resolve=True))
        self._warn_of_idle_switches()

    @property
    def is_replaying(self) -> bool:
        return self._replay is not None

    def wants_key_data(self) -> bool:
        return self._is_selected() and self._key_data is not None

    def save(self, stage: str, values: Callable[[], Mapping[str, object]]) -> None:
        if self._is_selected() and self._key_data is not None:
            with self.guard(f"key data of {stage}"):
                self._key_data.save(values())

    def save_rollout(self, rollout: Callable[[], object]) -> None:
        if self.wants_key_data():
            banner("Save Key Data")
            with self.guard("a rollout"):
                content, left_out = codec.encode(rollout())
                write_private(rollout_file(self._root.path, self._step, self._rollouts), content)
                for kind in sorted(left_out):
                    self._root.add_gap(f"a rollout holds a {kind}, which cannot be saved, and replays as None")
            self._rollouts += 1

    def load_rollout(self, layout: str) -> Any:
        assert self._replay is not None
        self._follow_trainer()
        rollout = self._replay.load(self._step, self._rollouts)
        self._rollouts += 1
        if rollout["layout"] != layout:
            raise ValueError(
                f"the saved rollouts are {rollout['layout']}, and this trainer's are {layout}. "
                "Record and replay with the same trainer: RayPPOTrainer, or the one that uses TransferQueue"
            )
        return rollout

    def start(self, stage: str) -> None:
        if self._is_selected() and self._settings.dumps(stage):
            settings, tokens = self._settings, self._settings.span("token_range")
            place = (str(self._root.path), stage, self._step)
            order = Order(*place, settings.level, settings.task, settings.memory_dump, tokens[0], tokens[-1])
            with self.guard(stage):
                self._stages[stage] = order, _holders(self._trainer, stage)
                self._tell(stage, "start")

    def stop(self, stage: str, timeout: float | None = None) -> None:
        if stage in self._stages and self._stages[stage][0].step == self._step:
            self._tell(stage, "stop", timeout)

    @contextlib.contextmanager
    def stage(self, stage: str) -> Iterator[None]:
        self.start(stage)
        try:
            yield
        except BaseException as error:
            if self._is_writing and self._step in self._settings.span("step"):
                self._root.add_gap(f"{stage} raised {type(error).__name__} in step {self._step}")
            self.stop(stage, _TIMEOUT_AFTER_FAILURE_S)
            raise
        self.stop(stage)

    @contextlib.contextmanager
    def guard(self, what: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            cause = getattr(error, "cause", error)
            self._root.add_gap(f"could not record {what}: {type(cause).__name__}: {cause}")

    def __enter__(self) -> Collector:
        return self

    def __exit__(self, error: type[BaseException] | None, *_: object) -> None:
        if self._is_writing and not self._was_selected and error is None:
            steps = f"step_start is {self._settings.step_start} and step_end is {self._settings.step_end}"
            alarm(f"no step was recorded: {steps}, and the run's last step, counted from 0, was {self._step}")
        self._finish(None if error is None else _TIMEOUT_AFTER_FAILURE_S)

    def _is_selected(self) -> bool:
        self._follow_trainer()
        is_selected = self._step in self._settings.span("step")
        self._was_selected |= is_selected
        return is_selected

    def _follow_trainer(self) -> None:
        """A stage may run several times in a step, so a step ends only when the next is seen."""
        step = self._trainer.global_steps - 1
        if step == self._step:
            return
        if step >= self._settings.span("step").stop:
            self._finish()
        for stage in [stage for stage, (order, _) in self._stages.items() if order.step == self._step]:
            self._tell(stage, "end_step")
        if self._key_data is not None:
            self._key_data.go_to(step)
        self._step, self._rollouts = step, 0

    def _finish(self, timeout: float | None = None) -> None:
        for stage in self._stages:
            self._tell(stage, "finish", timeout)
        self._stages.clear()
        if self._key_data is not None:
            self._key_data.finish()

    def _tell(self, stage: str, action: str, timeout: float | None = None) -> None:
        order, holders = self._stages[stage]
        with self.guard(stage):
            holders.tell(action, order, timeout)

    def _warn_of_idle_switches(self) -> None:
        settings, trainer = self._settings, self._trainer
        is_eager = trainer.config.actor_rollout_ref.rollout.get("enforce_eager", True)
        problems = {
            "actor_infer_dump records nothing while mock inference is on": settings.actor_infer_dump and self._replay,
            "actor_infer_dump cannot see into device graphs. Set actor_rollout_ref.rollout.enforce_eager=True": (
                settings.dumps(GENERATE) and not is_eager
            ),
            "reference_dump is on, but the run has no reference model": (
                settings.reference_dump and not trainer.use_reference_policy
            ),
            "critic_train_dump is on, but the run has no critic": settings.critic_train_dump and not trainer.use_critic,
            "memory_dump needs a layer dump to be on": settings.memory_dump and not any(map(settings.dumps, SWITCHES)),
        }
        for problem in filter(problems.get, problems):
            logger.warning(problem)


def _holders(trainer: Any, stage: str) -> Workers | Replicas:
    if stage == GENERATE:
        manager = getattr(trainer, "llm_server_manager", None) or trainer.async_rollout_manager
        return Replicas(manager.rollout_replicas)
    groups = {"actor": "actor_rollout_wg", "reference": "ref_policy_wg", "critic": "critic_wg"}
    return Workers(getattr(trainer, groups[stage.partition("_")[0]], trainer.actor_rollout_wg))


def _total_steps(trainer: Any) -> int:
    """The run ends with its last epoch, if that comes before `total_training_steps`."""
    per_epoch = getattr(trainer, "steps_per_epoch", None) or len(trainer.train_dataloader)
    return int(min(trainer.total_training_steps, per_epoch * trainer.config.trainer.total_epochs))
