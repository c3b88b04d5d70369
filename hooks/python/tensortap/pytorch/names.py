"""Which modules are recorded, and under which paths."""

from __future__ import annotations

import contextlib
import gc
import sys
import weakref
from collections.abc import Iterator, Sequence
from types import FrameType
from typing import Union

from torch import nn

from tensortap._native import Identity

Models = Union[nn.Module, Sequence[nn.Module], None]

_CONTAINERS = (nn.ModuleList, nn.ModuleDict, nn.ParameterList, nn.ParameterDict)
_WRAPPED_AS = {
    "DistributedDataParallel": "module",
    "DataParallel": "module",
    "DeepSpeedEngine": "module",
    "Float16Module": "module",
    "OptimizedModule": "_orig_mod",
}
_MAX_NAMED_UNSEEN = 20


class Named:
    __slots__ = ("identity", "module", "path")

    def __init__(self, module: nn.Module, path: str) -> None:
        self.module, self.path = module, path
        # Set once it has been called.
        self.identity: Identity | None = None


def as_list(model: Models) -> list[nn.Module]:
    models = [] if model is None else list(model) if isinstance(model, (list, tuple)) else [model]
    modules = [item for item in models if isinstance(item, nn.Module)]
    if len(modules) != len(models):
        raise TypeError(f"model must be a torch.nn.Module or a list of them, not {type(model).__name__}")
    return modules


def has_weights(module: nn.Module) -> bool:
    return next(module.parameters(), None) is not None


class Names:
    """It holds modules for one step only, so that the program can free them."""

    def __init__(self) -> None:
        self.by_id: dict[int, Named] = {}
        self._parameters: dict[int, tuple[str, Named]] | None = None
        self.is_discovering = True
        # Each model that was discovered and is alive, with its prefix.
        self._models: list[tuple[weakref.ref[nn.Module], str]] = []
        self._taken: set[str] = set()
        # Classes that have been met with neither weights nor an owner.
        self._loose: set[type] = set()

    def add_models(self, model: Models) -> None:
        self.is_discovering = model is None
        for index, root in enumerate(as_list(model)):
            self.add(root, "" if root is model else str(index))

    def add(self, root: nn.Module, prefix: str) -> None:
        self._parameters = None
        # `named_modules` gives the same, but passes each module up through a generator for each level.
        by_id, pending = self.by_id, [(root, prefix)]
        while pending:
            module, path = pending.pop()
            if id(module) not in by_id:
                by_id[id(module)] = Named(module, path)
                for name, child in reversed(list(module._modules.items())):
                    if child is not None:
                        pending.append((child, f"{path}.{name}" if path else name))

    @contextlib.contextmanager
    def renamed(self, module: nn.Module, path: str) -> Iterator[None]:
        before = self.by_id.get(id(module))
        named = self.by_id[id(module)] = Named(module, path)
        try:
            yield
        finally:
            if self.by_id.get(id(module)) is named:
                del self.by_id[id(module)]
                self.by_id.update({id(module): before} if before else {})

    def discover(self, module: nn.Module) -> Named | None:
        """Names the whole model around a module that the program called directly.

        The first model with parameters keeps its own paths. Others go under their class name.
        """
        inner = _unwrapped(module)
        root, prefix = self._known_model_of(inner) or self._new_model_of(inner)
        self.add(root, prefix)
        return self.by_id.get(id(module))

    def _known_model_of(self, module: nn.Module) -> tuple[nn.Module, str] | None:
        self._models = [known for known in self._models if known[0]() is not None]
        for reference, prefix in self._models:
            if (root := reference()) is not None and any(part is module for part in root.modules()):
                return root, prefix
        return None

    def _new_model_of(self, module: nn.Module) -> tuple[nn.Module, str]:
        # A loss is often made anew for each batch, and a search for its owner would take longer than the step.
        is_loose = type(module) in self._loose and not has_weights(module)
        root = module if is_loose else _unwrapped(_outermost_owner(module))
        prefix = type(root).__name__
        if not has_weights(root):
            self._loose.add(type(root))
        else:
            if not self._taken:
                prefix = ""
            elif prefix in self._taken:
                prefix += str(len(self._taken))
            self._taken.add(prefix)
        self._models.append((weakref.ref(root), prefix))
        return root, prefix

    def owner_of(self, parameter: object) -> tuple[str, Named] | None:
        """A parameter's full name, and the first module that holds it."""
        if self._parameters is None:
            self._parameters = {
                id(held): (f"{named.path}.{name}".lstrip("."), named)
                for named in reversed(self.by_id.values())
                for name, held in named.module._parameters.items()
            }
        return self._parameters.get(id(parameter))

    def never_called(self) -> str:
        """The outermost modules that did not pass through `__call__`, if any module did."""
        paths: list[str] = []
        for named in self.by_id.values():
            if not named.identity and named.path and not isinstance(named.module, _CONTAINERS):
                inside_last = paths and named.path.startswith(f"{paths[-1]}.")
                paths += [] if inside_last else [named.path]
        if not paths or not any(named.identity for named in self.by_id.values()):
            return ""
        more = f" and {len(paths) - _MAX_NAMED_UNSEEN} more" if len(paths) > _MAX_NAMED_UNSEEN else ""
        return ", ".join(paths[:_MAX_NAMED_UNSEEN]) + more

    def end_step(self) -> None:
        self.by_id.clear()
        self._parameters = None


def _unwrapped(module: nn.Module) -> nn.Module:
    while (name := _WRAPPED_AS.get(type(module).__name__)) and (inner := module._modules.get(name)) is not None:
        module = inner
    return module


def _outermost_owner(module: nn.Module) -> nn.Module:
    """Modules do not know their parents. The garbage collector does, at the price of one scan."""
    candidates = [candidate for candidate in gc.get_objects() if issubclass(type(candidate), nn.Module)]
    # It does not list what `gc.freeze` has set aside, and inference servers freeze their model.
    if gc.get_freeze_count():
        candidates += [part for running in _running_modules() for part in running.modules()]
    owners = {
        id(child): candidate for candidate in candidates for child in vars(candidate).get("_modules", {}).values()
    }
    while (owner := owners.pop(id(module), None)) is not None:
        module = owner
    return module


def _running_modules() -> Iterator[nn.Module]:
    """Those that have a method on this thread's stack."""
    frame: FrameType | None = sys._getframe()
    while frame is not None:
        if frame.f_code.co_varnames[:1] == ("self",) and isinstance(owner := frame.f_locals.get("self"), nn.Module):
            yield owner
        frame = frame.f_back
