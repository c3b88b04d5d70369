"""The two ways to switch capture on: msprobe's `PrecisionDebugger`, and a `with` block."""

from __future__ import annotations

import contextlib
import functools
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar

from torch import nn
from torch.utils.data.dataloader import _BaseDataLoaderIter

from tensortap._native import Session
from tensortap.pytorch.automatic import Automatic
from tensortap.pytorch.functions import wrapper
from tensortap.pytorch.names import Models, as_list
from tensortap.pytorch.patch import patched
from tensortap.pytorch.recorder import Recorder
from tensortap.pytorch.service import Service

if TYPE_CHECKING:
    from tensortap._command import AnyPath

_TASK_KEYS = ("scope", "list", "tensor_list", "data_mode", "summary_mode", "slice")

_custom_apis: dict[tuple[int, str], contextlib.ExitStack] = {}
_module_dumps = contextlib.ExitStack()


class PrecisionDebugger:
    """A process has one at a time, so its methods work on the class as well as on an instance.

    Constructing it again with no arguments or the same ones gives the same debugger.
    Other arguments, or a changed config file, end the run and begin another.
    """

    _instance: ClassVar[PrecisionDebugger | None] = None
    _recorder: Recorder
    _identity: object
    _patches: contextlib.ExitStack
    service: Service

    def __new__(
        cls,
        config_path: AnyPath | None = None,
        task: str | None = None,
        dump_path: AnyPath | None = None,
        level: str | None = None,
        step: Sequence[int | str] | None = None,
    ) -> PrecisionDebugger:
        given = {"task": task, "dump_path": dump_path, "level": level, "step": step}
        overrides = {key: value for key, value in given.items() if value is not None}
        identity, previous = (_config_identity(config_path), overrides), PrecisionDebugger._instance
        if previous is not None and identity in (previous._identity, (None, {})):
            return previous
        from_environment = None if overrides else os.environ.get("TENSORTAP_CONFIG") or None
        session = Session.open(from_environment if config_path is None else config_path, overrides)
        Automatic.give_way()
        if previous is not None:
            previous._patches.close()
            previous._recorder.finish()
        self = PrecisionDebugger._instance = super().__new__(cls)
        self._recorder, self._identity, self._patches = Recorder(session), identity, contextlib.ExitStack()
        self.service = Service(self, dump_path, functools.partial(cls, config_path, task, level=level, step=step))
        if session.settings()["enable_dataloader"]:
            self._patches.enter_context(_steps_at_batches(self._recorder))
        return self

    @classmethod
    def start(
        cls,
        model: Models = None,
        token_range: Sequence[int] | None = None,
        rank_id: int | None = None,
        scheduled_tokens: object = None,
    ) -> None:
        """Begins recording, if this step and rank are selected.

        Without `model`, the one given last is used, or else any that the program calls.
        `token_range=[a, b]` keeps the model's calls a to b of each step, counted from 0.
        `rank_id` replaces the rank that torch.distributed gives.
        `scheduled_tokens` serves only msprobe's `request_id`, which the config refuses.
        """
        cls._current().start(model, token_range, rank_id)

    @classmethod
    def stop(cls) -> None:
        """Pauses. Several spans from start to stop may share a step."""
        cls._current().stop()

    @classmethod
    def step(cls) -> None:
        """Ends the current step and begins the next. It does not wait for the files."""
        cls._current().step()

    @classmethod
    def set_init_step(cls, step: int) -> None:
        """Sets the number of the current step."""
        cls._current().set_step(step)

    @classmethod
    def flush(cls) -> None:
        """Returns once everything recorded so far can be read. It also happens at exit."""
        cls._current().flush()

    @classmethod
    def save(cls, variable: object, name: str, save_backward: bool = True) -> None:
        """Records a value or a nested container under `name`, and later its gradient."""
        if not isinstance(name, str):
            raise TypeError(f"name must be a string, not {type(name).__name__}")
        cls._current().save(variable, name, save_backward)

    @classmethod
    def register_custom_api(cls, module: object, api: str, api_prefix: str | None = None) -> None:
        """Records each call of the function `api` of a Python module, as `<api_prefix>.<api>`."""
        if not callable(function := getattr(module, api, None)):
            raise ValueError(f"{module!r} has no function named {api!r}")
        if (id(module), api) not in _custom_apis:
            name = f"{api_prefix or getattr(module, '__name__', 'Custom')}.{api}"
            recorded = wrapper(name, function, lambda: cls._instance._recorder.functions if cls._instance else None)
            _custom_apis[id(module), api] = undo = contextlib.ExitStack()
            undo.enter_context(patched(module, api, recorded))

    @classmethod
    def restore_custom_api(cls, module: object, api: str) -> None:
        """Undoes `register_custom_api`."""
        if (undo := _custom_apis.pop((id(module), api), None)) is not None:
            undo.close()

    @classmethod
    def _current(cls) -> Recorder:
        self = PrecisionDebugger._instance
        if self is None:
            raise RuntimeError("construct a PrecisionDebugger first: PrecisionDebugger(config_path='config.json')")
        if self._recorder.pid != os.getpid():
            self._recorder = Recorder(self._recorder.session.reopened())
        return self._recorder


def module_dump(module: nn.Module, dump_name: str) -> None:
    """Until `module_dump_end`, records `module` under `dump_name` and no operators."""
    if not isinstance(module, nn.Module) or not isinstance(dump_name, str):
        raise TypeError("module_dump takes a torch.nn.Module and a name")
    _module_dumps.enter_context(PrecisionDebugger._current().only_module(module, dump_name))


def module_dump_end() -> None:
    _module_dumps.close()


def _config_identity(path: AnyPath | None) -> object:
    if path is None:
        return None
    try:
        text = Path(path).read_bytes()
    except OSError:
        return object()
    # Such a file is meant to be edited while the run goes on.
    return Path(path).resolve(), b"" if b'"dump_enable"' in text else text


def _steps_at_batches(recorder: Recorder) -> contextlib.AbstractContextManager[None]:
    draw, batches = _BaseDataLoaderIter.__next__, 0

    def __next__(iterator: _BaseDataLoaderIter) -> Any:
        nonlocal batches
        with recorder.muted():
            batch = draw(iterator)
        if recorder.pid == os.getpid():
            if batches:
                recorder.step()
            batches += 1
            recorder.resume()
        return batch

    return patched(_BaseDataLoaderIter, "__next__", __next__)


@contextlib.contextmanager
def capture_block(model: Models, dump_path: AnyPath, config: dict[str, Any]) -> Iterator[Recorder]:
    as_list(model)
    config = {"level": "L0", **config, "dump_path": dump_path}
    token_range, rank_id = config.pop("token_range", None), config.pop("rank_id", None)
    section = {key: config.pop(key) for key in _TASK_KEYS if key in config}
    recorder = Recorder(Session.open(None, {str(config.get("task", "statistics")): section, **config}))
    Automatic.give_way()
    try:
        recorder.start(model, token_range, rank_id)
        yield recorder
    except BaseException as error:
        recorder.finish(error)
        raise
    recorder.finish()
