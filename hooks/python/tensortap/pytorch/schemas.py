"""What an operator's schema says about which of its arguments it reads and which it writes."""

from __future__ import annotations

from typing import Any

import torch

# They compute nothing. Autograd makes a `detach` for most results that it saves, but only under a mode.
_UNRECORDED = frozenset(
    ("aten::detach", "aten::alias", "aten::lift_fresh", "aten::set_", "aten::record_stream", "aten::is_pinned")
)
# Collectives are recorded by a kernel of their own, which also works at L0.
_UNRECORDED_NAMESPACES = frozenset(("profiler", "prim", "c10d", "_c10d_functional", "c10d_functional"))
# Their results hold whatever was in the memory before.
_ALLOCATING = frozenset(
    f"aten::{name}"
    for name in (
        "empty",
        "empty_like",
        "empty_strided",
        "empty_permuted",
        "new_empty",
        "new_empty_strided",
        "resize_",
        "resize_as_",
    )
)
# They write their first argument without reading it.
_OVERWRITING = frozenset(
    f"aten::{name}"
    for name in (
        "copy_",
        "fill_",
        "zero_",
        "normal_",
        "uniform_",
        "bernoulli_",
        "random_",
        "exponential_",
        "_foreach_copy_",
        "_foreach_zero_",
    )
)
_SHAPED_LIKE = ("_like", "new_zeros", "new_ones", "new_full")


class Plan:
    """How one operator is recorded."""

    __slots__ = (
        "call",
        "has_results",
        "is_recorded",
        "name",
        "operator",
        "unread",
        "unread_keywords",
        "written",
    )

    def __init__(self, operator: Any) -> None:
        self.operator = operator
        # Past the Python wrapper, where there is one.
        self.call = getattr(operator, "_op", operator)
        self.is_recorded = self.has_results = True
        # A bit for each positional argument whose numbers do not matter.
        self.unread = 0
        self.unread_keywords: list[str] = []
        # The position and name of each argument that is written and not also returned.
        self.written: list[tuple[int, str]] = []
        schema = getattr(operator, "_schema", None)
        if schema is None:
            self.name = f"HigherOrder.{operator.name()}"
            return
        namespace, _, short = schema.name.partition("::")
        self.name = f"{'Aten' if namespace == 'aten' else namespace}.{short}"
        self.is_recorded = schema.name not in _UNRECORDED and namespace not in _UNRECORDED_NAMESPACES
        returned = {name for result in schema.returns if result.alias_info for name in result.alias_info.before_set}
        writes = [
            (position, item)
            for position, item in enumerate(schema.arguments)
            if item.alias_info and item.alias_info.is_write
        ]
        self.written = [(position, item.name) for position, item in writes if not returned & item.alias_info.before_set]
        self.unread_keywords = [item.name for _, item in writes if item.kwarg_only]
        self.has_results = schema.name not in _ALLOCATING and not _is_view(operator, bool(writes))
        if not self.has_results:
            self.unread = sum(
                1 << position for position, item in enumerate(schema.arguments) if "Tensor" in str(item.type)
            )
        elif schema.name in _OVERWRITING or (namespace == "aten" and short.endswith(_SHAPED_LIKE)):
            self.unread = 1


def _is_view(operator: Any, writes: bool) -> bool:
    """A view's numbers are recorded where they are written and where they are read."""
    if torch.Tag.inplace_view in operator.tags or operator._schema.name == "aten::_unsafe_view":
        return True
    # First, since the dispatcher does not know `prim::layout` and the like, which a jagged tensor sends here.
    if writes or not any(result.alias_info for result in operator._schema.returns):
        return False
    # Under inference_mode composites arrive whole, and `to` and `reshape` only may return a view.
    return not torch._C._dispatch_has_kernel_for_dispatch_key(operator.name(), "CompositeImplicitAutograd")
