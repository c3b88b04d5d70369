"""Recording a call's gradients with hooks on the autograd nodes that it made.

No node is added to the graph, so gradients are summed in the same order as without capture, and
in-place modules work. A hook on an input tensor would see the sum over all its readers. So the call's
own share is taken from the edges that lead from its nodes to that input.

Hooks never hold a node: that would be a cycle through C++, which Python cannot collect.
"""

from __future__ import annotations

import re
from collections.abc import Sequence
from functools import cache, partial
from typing import Any, Optional

import torch
from torch import Tensor

from tensortap._native import ATTRIBUTE, GRAD_INPUT, GRAD_OUTPUT, PARAMETER_GRAD
from tensortap.pytorch.context import Context, Scope
from tensortap.pytorch.tensors import Unreadable, unobserved, unwrapped
from tensortap.pytorch.values import Leaves

Node = Any
Grads = Sequence[Optional[Tensor]]
# (node, which of its results) -> (node that receives it, as which argument, that node's sequence number)
Exits = dict[tuple[Node, int], tuple[Node, int, int]]

LEAF_SEQUENCE = 2**64 - 1
WANTS_GRADIENTS = 1 << GRAD_OUTPUT | 1 << GRAD_INPUT
# Operations whose gradient jumps when their input moves by a rounding. CopySlices hides an in-place one.
_KINKED = re.compile(
    r"(Relu|LeakyRelu|PreluKernel|Threshold|Hardtanh|Hardswish|Hardsigmoid|Clamp(Min|Max)?|Abs|Maximum|Minimum|A?[Mm](ax|in)"
    r"|\w*MaxPool\w+|Topk|Sort|CudnnRnn)(?=Backward)|CopySlices"
)
next_sequence = torch._C._autograd._get_sequence_nr


class Entrance:
    """Where a call's inputs stood in the graph when it began. An in-place call moves them."""

    __slots__ = ("first", "leaves", "ports", "views")

    def __init__(self, inputs: Leaves) -> None:
        self.ports: dict[tuple[Node, int], str] = {}
        self.leaves: dict[int, str] = {}
        self.views: list[tuple[str, Tensor, int, tuple[Node, int]]] = []
        for slot, value in inputs:
            if isinstance(value, Tensor) and value.requires_grad:
                if (node := value.grad_fn) is None:
                    self.leaves.setdefault(id(value), slot)
                    continue
                self.ports.setdefault((node, value.output_nr), slot)
                if (port := _base_port(value)) is not None:
                    self.views.append((slot, value, value._version, port))
        self.first: int = next_sequence()


class _Share:
    """One input's gradient, summed over the edges by which it leaves a call."""

    __slots__ = ("arrived", "call", "edges", "first", "layout", "shape", "slot", "total")

    def __init__(self, call: int, slot: str, first: int, shape: torch.Size | None) -> None:
        self.call, self.slot, self.first, self.shape = call, slot, first, shape
        self.edges = self.arrived = 0
        self.total: Tensor | None = None
        self.layout = ""


class Gradients:
    def __init__(self, context: Context) -> None:
        self._context = context
        self._send = context.values.send
        self._incomplete: dict[_Share, None] = {}
        # For each parameter: its hook, and the latest call of each module that owns it.
        self._parameters: dict[int, tuple[Any, dict[int, tuple[int, str]]]] = {}

    def watch_call(self, scope: Scope, parent: Scope, entrance: Entrance, outputs: Leaves) -> None:
        """Hooks the nodes of a call that has just returned."""
        first, made = entrance.first, {}
        for slot, value in outputs:
            # An output that is just an input has other readers, and its gradient is not this call's.
            if isinstance(value, Tensor) and (node := value.grad_fn) is not None and node._sequence_nr() >= first:
                made.setdefault((node, value.output_nr), (slot, value))
        if not made:
            return
        exits, read_inside, kinks = _walk([node for node, _ in made], entrance, scope.inner_exits)
        if kinks:
            self._send(scope.call, ATTRIBUTE, (("kinks", " ".join(sorted(kinks))),))
        for port, (slot, value) in made.items():
            if parent.call:
                parent.inner_exits[port[0]] = exits
            # If the call reads its own output, that gradient is partly the call's own work.
            if scope.call >> GRAD_OUTPUT & 1 and port not in read_inside:
                self._watch_output(scope.call, slot, value, port, first)
        if scope.call >> GRAD_INPUT & 1:
            self._watch_inputs(scope.call, entrance, exits)

    def watch_parameters(self, owner: object, call: int, parameters: Leaves) -> None:
        for name, parameter in parameters:
            if parameter.requires_grad and parameter.is_leaf and not parameter.is_inference():
                known = self._parameters.get(id(parameter))
                if known is None:
                    owners: dict[int, tuple[int, str]] = {}
                    hook = parameter.register_post_accumulate_grad_hook(partial(self._on_accumulated, owners))
                    # The parameter is held so that its id stays its own.
                    known = self._parameters[id(parameter)] = ((hook, parameter), owners)
                known[1][id(owner)] = (call, name)

    def watch_tensor(self, call: int, slot: str, tensor: Tensor) -> None:
        """Records the whole gradient of one tensor."""

        def on_gradient(grad: Tensor) -> None:
            hook.remove()
            self._record(call, GRAD_OUTPUT, slot, grad)

        hook = tensor.register_hook(on_gradient)

    def flush(self, reached: int = -1) -> None:
        """Records the shares of calls that backward has passed, though some of their edges never fired."""
        for share in [share for share in self._incomplete if share.first > reached]:
            self._complete(share)

    def end_step(self) -> None:
        self.flush()
        for (hook, _), _ in self._parameters.values():
            hook.remove()
        self._parameters.clear()

    def _watch_output(self, call: int, slot: str, value: Tensor, port: tuple[Node, int], first: int) -> None:
        node, index = port
        base = _base_port(value)
        if base is None or base[0]._sequence_nr() < first:
            node.register_prehook(partial(self._on_output, call, slot, index, node._sequence_nr()))
            return
        # If the view is later changed in place, its node drops out of the graph and the gradient goes
        # straight to its base. Otherwise both run, the view's first.
        through_view, shape, sequence = [False], value.shape, node._sequence_nr()

        def on_view(grads: Grads) -> None:
            through_view[0] = True
            self._on_output(call, slot, index, sequence, grads)

        def on_base(base_index: int, grads: Grads) -> None:
            if not through_view[0]:
                self._on_output(call, slot, base_index, sequence, grads, shape)
            through_view[0] = False

        node.register_prehook(on_view)
        base[0].register_prehook(partial(on_base, base[1]))

    def _watch_inputs(self, call: int, entrance: Entrance, exits: Exits) -> None:
        ports, shapes = entrance.ports, {}
        for slot, view, version, base in entrance.views:
            if view._version != version:
                ports[base], shapes[slot] = slot, view.shape
        shares: dict[str, _Share] = {}
        for (node, index), (target, argument, sequence) in exits.items():
            if sequence != LEAF_SEQUENCE:
                name = ports.get((target, argument))
            else:
                name = entrance.leaves.get(id(getattr(target, "variable", None))) if entrance.leaves else None
            if name is not None:
                share = shares.get(name) or shares.setdefault(name, _Share(call, name, entrance.first, shapes.get(name)))
                share.edges += 1
                node.register_hook(partial(self._on_edge, share, index))

    def _on_output(
        self, call: int, slot: str, index: int, sequence: int, grads: Grads, shape: torch.Size | None = None
    ) -> None:
        if self._incomplete:
            self.flush(sequence)
        self._record(call, GRAD_OUTPUT, slot, grads[index], shape)

    def _on_edge(self, share: _Share, index: int, results: Grads, _: Grads) -> None:
        if not self._context.active:
            return
        try:
            share.arrived += 1
            if (grad := results[index]) is not None:
                share.total = grad if share.total is None else _sum(share, grad)
        except Unreadable:
            self._context.unseen("input gradients that are summed from distributed or wrapped tensors")
            share.call = 0
        except Exception as error:
            self._context.fail(error)
        if share.arrived >= share.edges:
            self._complete(share)
        else:
            self._incomplete[share] = None

    def _complete(self, share: _Share) -> None:
        self._incomplete.pop(share, None)
        total, layout = share.total, share.layout
        share.total, share.arrived, share.layout = None, 0, ""
        self._record(share.call, GRAD_INPUT, share.slot, total, share.shape, layout)

    def _on_accumulated(self, owners: dict[int, tuple[int, str]], parameter: Tensor) -> None:
        if not self._context.active:
            return
        try:
            grad = _accumulated_grad(parameter)
            for call, name in owners.values():
                self._record(call, PARAMETER_GRAD, name, grad)
        except Exception as error:
            self._context.fail(error)

    def _record(
        self, call: int, role: int, slot: str, grad: Tensor | None, shape: torch.Size | None = None, layout: str = ""
    ) -> None:
        if grad is None or not self._context.active:
            return
        try:
            if shape is not None:
                with unobserved():
                    grad = grad.reshape(shape)
            self._send(call, role, ((slot, grad),), layout=layout)
        except Exception as error:
            self._context.fail(error)


def _base_port(tensor: Tensor) -> tuple[Node, int] | None:
    """The port of the tensor that this one merely reshapes, if it does."""
    base = tensor._base
    if base is None or type(tensor) is not Tensor or tensor.is_nested or base.grad_fn is None:
        return None
    is_reshape = tensor.layout == base.layout == torch.strided and tensor.numel() == base.numel()
    return (base.grad_fn, base.output_nr) if is_reshape and tensor.is_contiguous() and base.is_contiguous() else None


@cache
def _kink(node_type: type) -> str | None:
    return match[0] if (match := _KINKED.match(node_type.__name__)) else None


def _walk(
    outputs: list[Node], entrance: Entrance, inner_exits: dict[Node, Exits]
) -> tuple[Exits, set[tuple[Node, int]], set[str]]:
    """The edges that leave a call's part of the graph, the ports that edges within it lead to, and its own kinks.

    An inner call's part is crossed in one stride, so each node is visited once however deep it is nested.
    """
    first, ports = entrance.first, entrance.ports
    exits: Exits = {}
    inside: set[tuple[Node, int]] = set()
    kinks: set[str] = set()
    seen, pending = set(outputs), outputs
    while pending:
        node = pending.pop()
        edges = inner_exits.get(node)
        if edges is None:
            if kink := _kink(node.__class__):
                kinks.add(kink)
            edges = {
                (node, index): (target, argument, target._sequence_nr())
                for index, (target, argument) in enumerate(node.next_functions)
                if target is not None
            }
        for source, edge in edges.items():
            target, argument, sequence = edge
            # Each thread counts its own nodes, so an input made on another is known only by its port.
            if sequence < first or sequence == LEAF_SEQUENCE or (target, argument) in ports:
                exits[source] = edge
                continue
            inside.add((target, argument))
            if target not in seen:
                seen.add(target)
                pending.append(target)
    return exits, inside, kinks


def _sum(share: _Share, grad: Tensor) -> Tensor:
    (total, layout), (part, part_layout) = unwrapped(share.total), unwrapped(grad)
    if (share.layout or layout) != part_layout:
        raise Unreadable
    share.layout = part_layout
    with unobserved():
        return part + total if total.is_sparse else total + part


def _accumulated_grad(parameter: Tensor) -> Tensor | None:
    """Megatron sums into `main_grad`, either in its kernel or in a hook that has not run yet."""
    main_grad: Tensor | None = getattr(parameter, "main_grad", None)
    if main_grad is None:
        return parameter.grad
    if parameter.grad is None or getattr(parameter, "grad_added_to_main_grad", False):
        return main_grad
    with unobserved():
        return main_grad + parameter.grad
