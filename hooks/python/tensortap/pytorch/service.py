"""The part of msprobe's `debugger.service` through which verl's profiler gives each step and stage a folder."""

from __future__ import annotations

from typing import TYPE_CHECKING, Callable

if TYPE_CHECKING:
    from tensortap._command import AnyPath
    from tensortap.pytorch.debugger import PrecisionDebugger


class Service:
    # So that any other setting is refused.
    __slots__ = ("_construct", "_debugger", "_dump_path")

    def __init__(
        self, debugger: PrecisionDebugger, dump_path: AnyPath | None, construct: Callable[..., PrecisionDebugger]
    ) -> None:
        """`construct` makes a debugger like this one, given `dump_path`."""
        self._debugger, self._dump_path, self._construct = debugger, dump_path, construct

    @property
    def config(self) -> Service:
        return self

    @property
    def dump_path(self) -> AnyPath | None:
        """None if the config file gave it. Setting another ends the run, and begins one there at step 0."""
        return self._dump_path

    @dump_path.setter
    def dump_path(self, path: AnyPath) -> None:
        self._construct(dump_path=path)
        self._dump_path = path

    def reset_status(self) -> None:
        """Ends the step and waits for its files, since Ray kills its actors without an exit."""
        self._debugger.step()
        self._debugger.flush()
