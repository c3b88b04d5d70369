"""One run's capture: it puts the hooks in place while a selected step is started, and takes them away after."""

from __future__ import annotations

import atexit
import multiprocessing.util
import os
import sys
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Callable, ClassVar

import torch.distributed as dist
from torch import nn

from tensortap._native import Session
from tensortap.pytorch import older_torch
from tensortap.pytorch.boundaries import Boundaries
from tensortap.pytorch.collectives import Collectives
from tensortap.pytorch.context import Context
from tensortap.pytorch.environment import noting_graph_replays, noting_loss_scalers
from tensortap.pytorch.functions import Functions
from tensortap.pytorch.modules import Modules
from tensortap.pytorch.names import Models, Names, as_list
from tensortap.pytorch.npu import drain_task_queue
from tensortap.pytorch.operators import Operators
from tensortap.pytorch.optimizers import Optimizers
from tensortap.pytorch.origins import Origins
from tensortap.pytorch.parameters import Parameters


class Recorder:
    # The hooks are global, so only one recorder has them in place at a time.
    _installed: ClassVar[Recorder | None] = None

    def __init__(self, session: Session) -> None:
        self.session = session
        self.pid = os.getpid()
        self._context = Context(session)
        self._names = Names()
        self._parameters = Parameters(self._context)
        self._boundaries = Boundaries(self._context, self._parameters)
        self._optimizers = Optimizers(self._context, self._names)
        self._modules = Modules(self._context, self._boundaries, self._names, self._before_outermost)
        self._origins = Origins(self._context, self._parameters)
        self._operators = Operators(self._context, self._origins)
        self._collectives = Collectives(self._context, self._origins)
        self.functions = Functions(self._context, self._boundaries)
        self._on_outermost: Callable[[nn.Module], None] | None = None
        self._has_operators = False
        self._is_l2 = session.settings()["level"] == "L2"
        # These are slow to put in place and do nothing while paused, so they stay from one selected step to the next.
        self._standing_hooks = ExitStack()
        self._hooks = ExitStack()
        self._model: Models = None
        self._rank_id: int | None = None
        self._exit_hook: multiprocessing.util.Finalize[None] | None = None

    def start(self, model: Models = None, token_range: Sequence[int] | None = None, rank_id: int | None = None) -> None:
        as_list(model)
        if token_range is not None and self._is_l2:
            raise ValueError("token_range does not work at level L2; call step() for each token, and select steps")
        self._modules.token_range = _checked_range(token_range)
        if rank_id is not None:
            self._rank_id = checked_count("rank_id", rank_id)
        if model is not None:
            self._model = model
        self.resume()

    def resume(self) -> None:
        """Starts as last time."""
        self._prepare()
        self._drain()
        self.session.start()
        self._follow_session()

    def stop(self) -> None:
        self._drain()
        self._collectives.poll()
        self._pause_hooks()
        self.session.stop()

    def watch_outermost_calls(self, listener: Callable[[nn.Module], None]) -> None:
        """From now on the listener hears of them, in every step, and may start, stop and step."""
        self._on_outermost = listener
        self._install_standing_hooks()

    def save(self, variable: object, name: str, save_backward: bool) -> None:
        """At level `debug` it needs no start. At other levels it records between start and stop."""
        if self.session.settings()["level"] == "debug":
            self.resume()
        self.functions.save(variable, name, save_backward)

    @contextmanager
    def only_module(self, module: nn.Module, name: str) -> Iterator[None]:
        """In the block, `module` is recorded under `name`, and operators are not."""
        with self._names.renamed(module, name):
            had_operators, self._has_operators = self._has_operators, False
            self._operators.switch(False)
            try:
                yield
            finally:
                self._has_operators = had_operators and self._context.tap.active
                self._operators.switch(self._has_operators)

    def muted(self) -> AbstractContextManager[None]:
        return self._context.muted()

    def step(self) -> None:
        """Ends the current step and begins the next."""
        self._end_step()
        self.session.step()
        self._follow_session()

    def set_step(self, step: int) -> None:
        checked_count("step", step)
        self._end_step()
        self.session.set_step(step)
        self._follow_session()

    def flush(self) -> None:
        """Returns once everything recorded so far can be read."""
        self._drain()
        self.session.flush()

    def finish(self, error: BaseException | None = None) -> None:
        """Ends the run. With an error, an unfinished step is marked as incomplete."""
        if self.pid != os.getpid():
            return
        if error is not None:
            self.session.add_gap(f"the program stopped with {type(error).__name__}: {error}".removesuffix(": "))
        self._end_step()
        self._on_outermost = None
        self._remove_hooks()
        self.session.finish()
        atexit.unregister(self._finish_at_exit)
        if self._exit_hook is not None:
            self._exit_hook.cancel()
        self._model = None

    def _prepare(self) -> None:
        distributed = _is_distributed()
        world_size = dist.get_world_size() if distributed else 0
        if self._rank_id is not None:
            self.session.set_rank(self._rank_id, world_size if self._rank_id < world_size else 0)
        elif distributed:
            self.session.set_rank(dist.get_rank(), world_size)
        if self._exit_hook is None:
            atexit.register(self._finish_at_exit)
            # multiprocessing's children leave without running atexit.
            self._exit_hook = multiprocessing.util.Finalize(None, self._finish_at_exit, exitpriority=100)

    def _finish_at_exit(self) -> None:
        error = getattr(sys, "last_value", None) or sys.exc_info()[1]
        self.finish(None if isinstance(error, SystemExit) and not error.code else error)

    def _follow_session(self) -> None:
        if self.session.is_recording():
            with self._context.guard():
                self._names.add_models(self._model)
                self._resume_hooks()
        elif self.session.is_step_selected():
            self._pause_hooks()
        else:
            self._remove_hooks()

    def _install_standing_hooks(self) -> None:
        if Recorder._installed is not self:
            if (other := Recorder._installed) is not None:
                other._give_way()
            Recorder._installed = self
            self._standing_hooks.enter_context(self._modules.installed())
            self._standing_hooks.enter_context(noting_graph_replays(self._context))
            self._standing_hooks.enter_context(noting_loss_scalers(self._context))
            self._standing_hooks.enter_context(self._parameters.installed())
            if dist.is_available():
                self._standing_hooks.enter_context(self._collectives.installed())

    def _resume_hooks(self) -> None:
        settings = self.session.settings()
        if self._context.tap.active or settings["level"] in ("debug", "L2"):
            return
        self._install_standing_hooks()
        self._has_operators = settings["level"] != "L0"
        self._boundaries.on_crossing = self._origins.cross if self._has_operators or _is_distributed() else None
        self._origins.resume()
        self._hooks.enter_context(self._optimizers.installed())
        if self._has_operators:
            self._hooks.enter_context(self._operators.sparing_shy_kernels())
            self._hooks.enter_context(older_torch.shims())
        if settings["names"]:
            self._hooks.enter_context(self.functions.named_in(settings["names"]))
        self._context.tap.active = True
        self._operators.switch(self._has_operators)

    def _pause_hooks(self) -> None:
        self._context.tap.flush_gradients()
        self._context.tap.active = False
        self._has_operators = False
        self._operators.switch(False)
        self._hooks.close()

    def _remove_hooks(self) -> None:
        self._pause_hooks()
        if self._on_outermost is None:
            self._standing_hooks.close()
            if Recorder._installed is self:
                Recorder._installed = None

    def _before_outermost(self, module: nn.Module) -> None:
        if self._on_outermost is not None:
            self._on_outermost(module)
        self._optimizers.abandon()
        # A mode belongs to one thread, and inference_mode can switch it off.
        self._operators.switch(self._has_operators)

    def _give_way(self) -> None:
        if self._context.tap.active:
            self.session.add_gap("another capture began in the same process, and took over")
        self.stop()
        self._on_outermost = None
        self._remove_hooks()

    def _drain(self) -> None:
        if self._is_l2:
            with self._context.guard():
                drain_task_queue()

    def _end_step(self) -> None:
        self._drain()
        self._pause_hooks()
        self._collectives.end_step()
        self._parameters.end_step()
        self._origins.end_step()
        self._modules.end_step()
        self._names.end_step()

    @classmethod
    def _after_fork(cls) -> None:
        """A child, such as a DataLoader's worker, must not go on recording its parent's step."""
        if (inherited := cls._installed) is not None:
            inherited._context.tap.active = False
            inherited._on_outermost = None
            inherited._remove_hooks()


os.register_at_fork(after_in_child=Recorder._after_fork)


def _is_distributed() -> bool:
    return dist.is_available() and dist.is_initialized()


def checked_count(name: str, value: object) -> int:
    if isinstance(value, bool) or not isinstance(value, int) or not 0 <= value < 2**32:
        raise ValueError(f"{name} must be an integer from 0 to 2**32 - 1, not {value!r}")
    return value


def _checked_range(ends: Sequence[int] | None) -> range | None:
    if ends is None:
        return None
    if not isinstance(ends, (list, tuple)) or len(ends) != 2:
        raise ValueError(f"token_range must be [first, last], not {ends!r}")
    first, last = (checked_count("each end of token_range", end) for end in ends)
    if first > last:
        raise ValueError(f"token_range must not fall, as {ends!r} does")
    return range(first, last + 1)
