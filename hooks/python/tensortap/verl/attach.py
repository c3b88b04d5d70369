"""Getting from `import verl` to the trainer's `fit`, in whichever process Ray runs that."""

from __future__ import annotations

import contextlib
import functools
import inspect
import json
import os
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from tensortap._imports import after_import
from tensortap.verl.log import alarm, logger

HYDRA_KEY = "ascend_precision_collector"
_MODULES, _LAUNCH_FOLDER = "VERL_USE_EXTERNAL_MODULES", "TENSORTAP_VERL_LAUNCH_FOLDER"
_TRAINERS = {
    "verl.trainer.ppo.ray_trainer": "RayPPOTrainer",
    "verl.trainer.main_ppo_sync": "PPOTrainer",
    "verl.trainer.ppo.v1.trainer_base": "PPOTrainer",
}

_is_fitting = False


def install() -> None:
    after_import("ray", _reach_ray_workers)
    after_import("verl.utils.tracking", _watch_for_other_trainers)
    for module in _TRAINERS:
        after_import(module, functools.partial(_attach_to_trainer, module, _TRAINERS[module]))


def _reach_ray_workers() -> None:
    """The workers of a cluster that was started earlier inherit neither our environment nor our working folder."""
    import ray

    job = ray.get_runtime_context() if ray.is_initialized() else None
    if job and job.worker.mode == ray.SCRIPT_MODE and _MODULES not in job.runtime_env.get("env_vars", {}):
        alarm(f"Ray was started first, so its workers may not load the collector. Put {_MODULES} in its runtime_env")
    initialize = ray.init

    @functools.wraps(initialize)
    def init(*args: Any, **kwargs: Any) -> Any:
        # With `python -m`, the trainer's module is never imported under its own name.
        main = getattr(vars(sys.modules["__main__"]).get("__spec__"), "name", None)
        if main in _TRAINERS:
            _attach_to_trainer("__main__", _TRAINERS[main])
        environment = dict(kwargs.get("runtime_env") or {})
        environment["env_vars"] = _with_our_variables(environment.get("env_vars") or {})
        return initialize(*args, **{**kwargs, "runtime_env": environment})

    ray.init = init


def _with_our_variables(given: dict[str, str]) -> dict[str, str]:
    modules = f"{os.environ.get(_MODULES, '')},{given.get(_MODULES, '')},{__package__}".split(",")
    ours = {_MODULES: ",".join(dict.fromkeys(filter(None, modules))), _LAUNCH_FOLDER: str(_launch_folder())}
    # Under `ray job submit`, Ray refuses a variable that the job sets too.
    job = json.loads(os.environ.get("RAY_JOB_CONFIG_JSON_ENV_VAR", "{}"))
    of_job = (job.get("runtime_env") or {}).get("env_vars") or {}
    return {**given, **{name: value for name, value in ours.items() if name not in of_job}}


def _launch_folder() -> Path:
    return Path(os.environ.get(_LAUNCH_FOLDER) or Path.cwd())


def _attach_to_trainer(module: str, name: str) -> None:
    trainer = getattr(sys.modules[module], name)
    _wrap_fit(trainer)

    def subclassed(subclass: Any, /, **options: Any) -> None:
        """Recipes such as DAPO bring their own `fit`."""
        super(trainer, subclass).__init_subclass__(**options)
        _wrap_fit(subclass)

    trainer.__init_subclass__ = classmethod(subclassed)


def _wrap_fit(trainer: Any) -> None:
    fit = vars(trainer).get("fit")
    if inspect.isfunction(fit) and not inspect.iscoroutinefunction(fit):

        @functools.wraps(fit)
        def collected(self: Any, *args: Any, **kwargs: Any) -> Any:
            with _collecting(self, [*args, *kwargs.values()]):
                return fit(self, *args, **kwargs)

        trainer.fit = collected


@contextlib.contextmanager
def _collecting(trainer: Any, arguments: list[Any]) -> Iterator[None]:
    global _is_fitting
    was_fitting, _is_fitting = _is_fitting, True
    try:
        with contextlib.ExitStack() as stack:
            if not was_fitting and (path := _settings_path(trainer.config)):
                _begin(stack, trainer, arguments, path)
            yield
    finally:
        _is_fitting = was_fitting


def _begin(stack: contextlib.ExitStack, trainer: Any, arguments: list[Any], path: str) -> None:
    from tensortap.verl.collector import Collector
    from tensortap.verl.padded import PaddedTrainer
    from tensortap.verl.queued import QueuedTrainer
    from tensortap.verl.settings import Settings

    settings = Settings.read(_launch_folder() / Path(path).expanduser(), _launch_folder())
    if not settings.msprobe:
        logger.warning("The collector is off: `msprobe` is not True in %s", path)
        return
    collector = stack.enter_context(Collector(settings, trainer))
    adapter = QueuedTrainer if hasattr(trainer, "replay_buffer") else PaddedTrainer
    # A run that was to replay must not train on other data instead.
    with contextlib.nullcontext() if collector.is_replaying else collector.guard("this kind of trainer"):
        # 0.9's `fit` is given the rollout manager, and the earlier ones have it already.
        manager = getattr(trainer, "async_rollout_manager", None) or arguments[0]
        adapter(collector, trainer, stack).attach(manager)


def _settings_path(config: Any) -> str | None:
    path = config.get(HYDRA_KEY)
    return None if path in (None, "", "None") else str(path)


def _watch_for_other_trainers() -> None:
    """Every trainer hands its config to a `Tracking`, including those that we cannot attach to."""
    tracking = sys.modules["verl.utils.tracking"].Tracking
    construct = tracking.__init__

    @functools.wraps(construct)
    def constructed(*args: Any, **kwargs: Any) -> None:
        if not _is_fitting and _settings_path(kwargs.get("config") or {}):
            alarm(f"{HYDRA_KEY} is set, but the collector cannot attach to this trainer. Nothing is saved or replayed")
        construct(*args, **kwargs)

    tracking.__init__ = constructed
