"""Placing an operator in its module, phase and line. In backward, those are its forward's.

A dispatch mode runs below autograd and never sees a node. But nodes are numbered as they are made, and
an operator's node is the last one made before the mode sees it.
"""

from __future__ import annotations

import threading
from types import FrameType
from typing import Any

import torch

from tensortap._native import BACKWARD, FORWARD, Identity
from tensortap.pytorch.context import Context, Scope
from tensortap.pytorch.parameters import Parameters

# The operator, the call around it, and its stack.
Origin = tuple[int, int, int]

_UNKNOWN: Origin = (0, 0, 0)
_LEAF_SEQUENCE = 2**64 - 1
_next_sequence = torch._C._autograd._get_sequence_nr
_current_node = torch._C._current_autograd_node
_graph_task = torch._C._current_graph_task_id


class _Counter(threading.local):
    """Each thread numbers its own nodes."""

    def __init__(self) -> None:
        self.next = _next_sequence()
        self.latest = _UNKNOWN


class Origins:
    def __init__(self, context: Context, parameters: Parameters) -> None:
        self._context, self._parameters = context, parameters
        self._counter = _Counter()
        self._nodes: dict[int, Origin] = {}
        # Recomputation may run on a device's own thread, whose numbers clash with the first forward's.
        self._recomputed: dict[int, Origin] = {}
        self._recomputing_task = -1

    def begin(self, identity: Identity, caller: FrameType | None) -> int:
        """Begins the call of an operator that `caller` is running, directly or through a backward pass."""
        context, node = self._context, _current_node()
        scopes = context.thread.scopes
        scope = scopes[-1] if scopes else context.thread.outside
        if node is not None and not _is_recomputing(scope, caller):
            origin, parent, stack = self._of(node)
            return context.tap.begin(identity, BACKWARD, parent, stack, False, origin)
        stack = context.stacks.at(caller, scope.frame, scope.stack)
        # Callbacks at the end of a backward pass run under no node.
        phase = BACKWARD if node is None and _graph_task() != scope.task else scope.phase
        call = context.tap.begin(identity, phase, scope.call, stack, node is not None)
        if phase == FORWARD:
            self._add_operator((call, scope.call, stack))
        return call

    def resume(self) -> None:
        self._counter = _Counter()

    def end_step(self) -> None:
        self._nodes.clear()
        self._recomputed.clear()

    def _add_operator(self, origin: Origin) -> None:
        counter, following = self._counter, _next_sequence()
        if following != counter.next:
            nodes = self._table()
            # An in-place operator on a view gets its nodes afterwards.
            for sequence in range(counter.next, following - 1):
                nodes[sequence] = counter.latest if counter.latest[1] == origin[1] else origin
            nodes[following - 1] = origin
            counter.next = following
        counter.latest = origin

    def cross(self, scope: Scope) -> None:
        """Gives the nodes that no operator has claimed to the scope that they were made in."""
        counter, following = self._counter, _next_sequence()
        if following != counter.next:
            origin = counter.latest if counter.latest[1] == scope.call else (0, scope.call, scope.stack)
            self._table().update(dict.fromkeys(range(counter.next, following), origin))
            counter.next = following

    def _of(self, node: Any) -> Origin:
        sequence = node._sequence_nr()
        if sequence == _LEAF_SEQUENCE:
            return (0, *self._parameters.reader_of(getattr(node, "variable", None)))
        if self._recomputed:
            if _graph_task() != self._recomputing_task:
                return self._recomputed.get(sequence) or self._nodes.get(sequence, _UNKNOWN)
            self._recomputed.clear()
        return self._nodes.get(sequence, _UNKNOWN)

    def _table(self) -> dict[int, Origin]:
        task = _graph_task()
        if task == -1:
            return self._nodes
        self._recomputing_task = task
        return self._recomputed


def _is_recomputing(scope: Scope, caller: FrameType | None) -> bool:
    """Whether an operator that runs during backward is a forward one, as under activation checkpointing."""
    if scope.task != -1:
        return scope.task == _graph_task()
    return torch.is_grad_enabled() and caller is not None and caller.f_code.co_name != "_engine_run_backward"
