"""Telling the processes that hold the models when a stage begins and ends. This runs in the trainer."""

from __future__ import annotations

import functools
from typing import Any, Callable

import ray

from tensortap.verl import engines, layers
from tensortap.verl.layers import Order


class Workers:
    """A worker group. Every Ray actor can run a function that it is sent, so no worker class is patched."""

    def __init__(self, group: Any) -> None:
        self._group = group

    def tell(self, action: str, order: Order, timeout: float | None) -> None:
        work = getattr(layers, action)
        _wait([_send(worker, work, order) for worker in self._group.workers], timeout)


class Replicas:
    def __init__(self, replicas: list[Any]) -> None:
        self._replicas = replicas

    def tell(self, action: str, order: Order, timeout: float | None) -> None:
        work, calls, ranks = functools.partial(engines.tell, action), [], 0
        for replica in self._replicas:
            calls += [_send(server, work, order._replace(first_rank=ranks)) for server in replica.servers]
            ranks += replica.world_size
        if (reached := sum(_wait(calls, timeout))) < max(ranks, 1):
            raise LookupError(f"only {reached} of the rollout engine's {ranks} processes run a known model runner")


def _send(actor: Any, work: Callable[..., object], order: Order) -> Any:
    return actor.__ray_call__.remote(work, order)


def _wait(calls: list[Any], timeout: float | None) -> list[Any]:
    results: list[Any] = ray.get(calls, timeout=timeout)
    return results
