"""The advisor on dumps in msprobe's format, which has no storages, no counts and no order of messages."""

import itertools
import json
from math import inf, nan
from pathlib import Path

import pytest


def tensor(low, high=None, shape=(4, 8)):
    high = low if high is None else high
    numbers = {"Max": high, "Min": low, "Mean": (low + high) / 2, "Norm": abs(low) + abs(high)}
    return {"type": "torch.Tensor", "dtype": "torch.float32", "shape": list(shape), **numbers, "requires_grad": True}


def number(value):
    return {"type": type(value).__name__, "value": value}


def group(*ranks):
    return {"type": "torch.ProcessGroup", "group_ranks": list(ranks), "group_id": "0"}


def call(name, inputs, *outputs, **keywords):
    return name, {"input_args": inputs, "input_kwargs": keywords, "output": list(outputs)}


def batch(operation, data, peer):
    operations = [{"class_type": "torch.distributed.P2POp", "tensor": data, "op": operation, "peer": peer, "tag": 0}]
    return call("Distributed.batch_isend_irecv", [operations], operations)


GOOD, OTHER, BAD, LOSS = tensor(-1.0, 1.0), tensor(-2.0, 3.0), tensor(nan), tensor(nan, shape=())
BIRTH = call("Torch.log", [GOOD], BAD)
USE = call("Tensor.mean", [BAD], LOSS)


@pytest.fixture
def advise(cli):
    def run(ranks, status=1):
        for rank, calls in ranks.items():
            counts = {name: itertools.count() for name, _ in calls}
            data = {f"{name}.{next(counts[name])}.forward": entry for name, entry in calls}
            Path(f"step0/rank{rank}").mkdir(parents=True)
            Path(f"step0/rank{rank}/dump.json").write_text(json.dumps({"level": "L1", "data": data}))
        return cli("advisor", "-i", "step0", "--json", status=status).answer

    return run


def blamed(answer):
    return [(finding["rank"], finding["name"], finding["confidence"]) for finding in answer["findings"]]


@pytest.mark.parametrize(
    ("send", "receive"),
    [
        (call("Distributed.send", [BAD], BAD, dst=number(0)), call("Distributed.recv", [None], BAD, src=number(1))),
        (call("Distributed.isend", [BAD, number(0)], None), call("Distributed.recv", [None, number(1)], BAD)),
        (call("Distributed.send", [BAD, number(0)], BAD), call("Distributed.irecv", [None], BAD)),
        (batch("isend", BAD, 0), batch("irecv", OTHER, 1)),
        (call("Distributed.broadcast", [BAD, number(1)], BAD), call("Distributed.broadcast", [BAD, number(1)], BAD)),
        (call("Distributed.all_reduce", [BAD], BAD), call("Distributed.all_reduce", [GOOD], BAD)),
        (
            call("Distributed.all_gather", [None, BAD], [GOOD, BAD], BAD),
            call("Distributed.all_gather", [None, GOOD], [GOOD, BAD], GOOD),
        ),
    ],
    ids=["keywords", "positions", "from anyone", "batch", "broadcast", "all_reduce", "all_gather"],
)
def test_the_sender_is_blamed(advise, send, receive):
    answer = advise({0: [receive, USE], 1: [BIRTH, send]})
    assert blamed(answer) == [(1, "Torch.log.0.forward", 1)]
    assert [event["to"] for event in answer["findings"][0]["story"] if event["to"]] == [[0]]


def test_groups_are_paired_apart(advise):
    def reduced(sent, received, *ranks):
        return call("Distributed.all_reduce", [sent], received, group(*ranks), group=group(*ranks))

    ranks = {rank: [reduced(GOOD, OTHER, 0, 1)] for rank in (0, 1)}
    ranks |= {2: [reduced(GOOD, BAD, 2, 3), USE], 3: [BIRTH, reduced(BAD, BAD, 2, 3)]}
    assert blamed(advise(ranks)) == [(3, "Torch.log.0.forward", 1)]


def test_a_mismatched_collective_is_named(advise):
    reduced = call("Distributed.all_reduce", [GOOD], OTHER)
    (finding,) = advise({0: [reduced, reduced, BIRTH, USE], 1: [reduced]})["findings"]
    assert finding["confidence"] == 0.8 and "rank 1 has no such call" in finding["missing"][0]


def test_a_rank_above_those_in_the_dump_is_suspected(advise):
    calls = [call("Distributed.all_reduce", [GOOD], BAD), USE]
    (finding,) = advise({0: calls, 1: calls})["findings"]
    assert (finding["rank"], finding["cause"]) == (2, "missing_rank")


def test_masks_and_unwritten_buffers_do_not_take_the_blame(advise):
    masked = tensor(-inf, 0.7)
    harmless = [
        call("Tensor.__setitem__", [BAD, number(0), GOOD], None),
        call("Tensor.masked_fill", [GOOD, number(-inf)], masked),
        call("Functional.softmax", [masked], OTHER),
    ]
    answer = advise({0: [*harmless, BIRTH, USE]})
    assert blamed(answer) == [(0, "Torch.log.0.forward", 1)]
    assert [one["name"] for one in answer["dismissed"]] == [f"{name}.0.forward" for name, _ in harmless[:2]]


def test_a_fully_masked_row_is_born_in_the_softmax(advise):
    masked = tensor(-inf, 0.7)
    calls = [call("Tensor.masked_fill", [GOOD, number(-inf)], masked), call("Functional.softmax", [masked], BAD), USE]
    (finding,) = advise({0: calls})["findings"]
    assert finding["name"] == "Functional.softmax.0.forward" and "masked entirely" in finding["reason"]


def test_an_overflow_to_minus_inf_is_no_mask(advise):
    lowest, overflowed = tensor(-3.4e38, 0.0), tensor(-inf, 0.7)
    calls = [call("Tensor.__add__", [GOOD, lowest], overflowed), call("Functional.softmax", [overflowed], BAD), USE]
    (finding,) = advise({0: calls})["findings"]
    assert finding["name"] == "Tensor.__add__.0.forward"
    assert [event["name"] for event in finding["story"] if event["turn"] == "first_nan"] == [f"{calls[1][0]}.0.forward"]
