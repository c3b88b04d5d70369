"""One run's capture: it puts the hooks in place while a selected step is started, and takes them away after."""

from __future__ import annotations

import atexit
import multiprocessing.util
import os
import sys
from collections.abc import Sequence
from contextlib import AbstractContextManager, ExitStack
from typing import ClassVar

import torch.distributed as dist

from tensortap._native import Session
from tensortap.pytorch.boundaries import Boundaries
from tensortap.pytorch.context import Context
from tensortap.pytorch.gradients import Gradients
from tensortap.pytorch.modules import Modules
from tensortap.pytorch.names import Models, Names, as_list


class Recorder:
    # The hooks are global, so only one recorder has them in place at a time.
    _installed: ClassVar[Recorder | None] = None

    def __init__(self, session: Session) -> None:
        self.session = session
        self.pid = os.getpid()
        self._context = Context(session)
        self._names = Names()
        self._gradients = Gradients(self._context)
        self._boundaries = Boundaries(self._context, self._gradients)
        self._modules = Modules(self._context, self._boundaries, self._names)
        self._hooks = ExitStack()
        self._model: Models = None
        self._rank_id: int | None = None
        self._exit_hook: multiprocessing.util.Finalize[None] | None = None

    def start(self, model: Models = None, token_range: Sequence[int] | None = None, rank_id: int | None = None) -> None:
        as_list(model)
        self._modules.token_range = _checked_range(token_range)
        if rank_id is not None:
            self._rank_id = checked_count("rank_id", rank_id)
        if model is not None:
            self._model = model
        self.resume()

    def resume(self) -> None:
        """Starts as last time."""
        self._prepare()
        self.session.start()
        self._follow_session()

    def stop(self) -> None:
        self._remove_hooks()
        self.session.stop()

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
        self.session.flush()

    def finish(self, error: BaseException | None = None) -> None:
        """Ends the run. With an error, an unfinished step is marked as incomplete."""
        if self.pid != os.getpid():
            return
        if error is not None:
            self.session.add_gap(f"the program stopped with {type(error).__name__}: {error}")
        self._end_step()
        self.session.finish()
        atexit.unregister(self._finish_at_exit)
        if self._exit_hook is not None:
            self._exit_hook.cancel()
        self._model = None

    def _prepare(self) -> None:
        distributed = dist.is_available() and dist.is_initialized()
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
        if not self.session.is_recording():
            self._remove_hooks()
            return
        try:
            self._names.add_models(self._model)
            if Recorder._installed is not self:
                self._install_hooks()
        except Exception as error:
            self._context.fail(error)

    def _install_hooks(self) -> None:
        if (other := Recorder._installed) is not None:
            other.session.add_gap("another capture began in the same process, and took over")
            other.stop()
        Recorder._installed = self
        self._context.active = True
        self._hooks.enter_context(self._modules.installed())

    def _remove_hooks(self) -> None:
        if Recorder._installed is self:
            self._gradients.flush()
            self._context.active = False
            Recorder._installed = None
            self._hooks.close()

    def _end_step(self) -> None:
        self._remove_hooks()
        self._gradients.end_step()
        self._modules.end_step()
        self._names.end_step()
        self._context.end_step()

    @classmethod
    def _after_fork(cls) -> None:
        """A child, such as a DataLoader's worker, must not go on recording its parent's step."""
        if (inherited := cls._installed) is not None:
            inherited._context.active = False
            inherited._remove_hooks()


os.register_at_fork(after_in_child=Recorder._after_fork)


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
