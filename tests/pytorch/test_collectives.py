"""Collectives on real gloo ranks. ranks.py holds what they run."""

import json
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

import pytest
import tensortap
import torch

RANKS = range(3)
SUM = [30, 33, 36]
needs_fsdp = pytest.mark.skipif(torch.__version__ < "2.6", reason="FSDP2 needs CUDA in this torch")
FSDP = pytest.param("fsdp", marks=needs_fsdp)


class Job:
    def __init__(self, name, folder):
        program = Path(__file__).with_name("ranks.py")
        done = subprocess.run([sys.executable, program, name], cwd=folder, capture_output=True, text=True, timeout=400)
        assert done.returncode == 0, done.stderr
        self.folder = folder
        self.returned = [json.loads(path.read_text()) for path in sorted(folder.glob("returned*.json"))]

    def collectives(self, path, rank, step=0):
        dump = tensortap.load(self.folder / path)
        assert dump.complete, dump.gaps
        assert not [what for what in dump.unseen if "collective" in what]
        return [record for record in dump.find(step=step, rank=rank) if record.kind == "collective"]


class Call(NamedTuple):
    name: str
    before: list
    after: list


@pytest.fixture(scope="module")
def calls(tmp_path_factory):
    return Job("calls", tmp_path_factory.mktemp("calls"))


@pytest.fixture(scope="module")
def training(tmp_path_factory):
    return Job("training", tmp_path_factory.mktemp("training"))


@pytest.fixture(params=["L0", "mix"])
def level(request):
    return request.param


def of(rank):
    return [10 * rank + index for index in range(3)]


def values(record, role):
    return [value for value in record.values if value.role == role]


def name_of(record):
    return record.name.partition("Distributed.")[2].partition(".")[0]


def data(records):
    return [
        Call(name_of(record), *([v.numpy().tolist() for v in values(record, role)] for role in ("input", "output")))
        for record in records
    ]


def attribute(records, name):
    return [{value.name: value.scalar for value in record.values}.get(f"attributes.{name}") for record in records]


def test_the_program_gets_back_what_it_would(calls):
    assert calls.returned[0]["off"]["asynchronous"] == [True] * 12
    assert calls.returned[1]["off"]["point_to_point"] == [0, 0]
    assert calls.returned[0]["off"]["futures"] == [-30, -33, -36]
    for returned in calls.returned:
        assert returned["L0"] == returned["mix"] == returned["off"]


@pytest.mark.parametrize("rank", RANKS)
@pytest.mark.parametrize("case", ["blocking", "asynchronous"])
def test_each_collective_holds_its_data_before_and_after(calls, level, case, rank):
    records, own, everyone = calls.collectives(f"{level}/{case}", rank), [of(rank)], [of(other) for other in RANKS]
    assert data(records) == [
        Call("all_reduce", own, [SUM]),
        Call("all_reduce", own, [of(2)]),
        Call("broadcast", own if rank == 1 else [], [of(1)]),
        Call("reduce", own, [SUM] if rank == 2 else []),
        Call("all_gather", own, everyone),
        Call("all_gather_into_tensor", own, [of(0) + of(1) + of(2)]),
        Call("reduce_scatter_tensor", own, [[SUM[rank]]]),
        Call("gather", own, everyone if rank == 1 else []),
        Call("scatter", [[20], [21], [22]] if rank == 2 else [], [[20 + rank]]),
        Call("all_to_all_single", own, [[rank, 10 + rank, 20 + rank]]),
        Call("all_reduce_coalesced", [of(rank), [10 * rank]], [SUM, [30]]),
    ]
    assert attribute(records, "sequence") == list(range(11))
    assert set(attribute(records, "group")) == {"0,1,2"}
    assert attribute(records, "reduction")[:2] == ["sum", "max"]
    assert attribute(records, "root")[:9] == [None, None, 1, 2, None, None, None, 1, 2]
    assert "ranks.py:" in records[0].source


@pytest.mark.parametrize("rank", RANKS)
def test_collectives_of_lists(calls, level, rank):
    if not calls.returned[rank]["off"]["lists"]:
        pytest.skip("gloo lacks them in this torch")
    pieces = [[number] for number in of(rank)]
    assert data(calls.collectives(f"{level}/lists", rank)) == [
        Call("reduce_scatter", pieces, [[SUM[rank]]]),
        Call("all_to_all", pieces, [[rank], [10 + rank], [20 + rank]]),
    ]


@pytest.mark.parametrize(("case", "count"), [("futures", 21), ("polled", 1)])
def test_a_result_is_read_before_a_program_that_never_calls_wait_overwrites_it(calls, level, case, count):
    for rank in RANKS:
        assert data(calls.collectives(f"{level}/{case}", rank)) == [Call("all_reduce", [of(rank)], [SUM])] * count


def test_send_and_recv_name_their_peer_and_order(calls, level):
    sent, blocking, asynchronous = (calls.collectives(f"{level}/point_to_point", rank) for rank in RANKS)
    assert data(sent) == [Call("send", [[first, first + 1, first + 2]], []) for first in range(3)]
    assert data(blocking + asynchronous) == [Call("recv", [], [[first, first + 1, first + 2]]) for first in range(3)]
    assert attribute(sent, "peer") == [1, 1, 2]
    assert attribute(blocking + asynchronous, "peer") == [0, 0, 0]
    for records in (sent, blocking + asynchronous):
        assert attribute(records, "tag") == [0, 0, 7]
        assert attribute(records, "sequence") == [0, 1, 0]


@pytest.mark.parametrize("rank", RANKS)
def test_batch_isend_irecv(calls, level, rank):
    records, following, previous = calls.collectives(f"{level}/ring", rank), (rank + 1) % 3, (rank - 1) % 3
    assert data(records) == [Call("send", [of(rank)], []), Call("recv", [], [of(previous)])]
    assert attribute(records, "peer") == [following, previous]


def test_a_subgroup_has_global_ranks_and_its_own_order(calls, level):
    assert attribute(calls.collectives(f"{level}/pair", 0), "sequence") == [0, 1]
    for rank, peer in ((1, 2), (2, 1)):
        records = calls.collectives(f"{level}/pair", rank)
        assert attribute(records, "group") == ["0,1,2", "1,2", "1,2", "1,2", "0,1,2"]
        assert attribute(records, "sequence") == [0, 0, 1, 0, 1]
        assert attribute(records, "root")[2] == 2
        assert attribute(records, "peer")[3] == peer
        assert [call.after for call in data(records)[1:3]] == [[[30, 32, 34]], [of(2)]]


@pytest.mark.parametrize("rank", RANKS)
def test_functional_collectives(calls, level, rank):
    assert data(calls.collectives(f"{level}/functional", rank)) == [
        Call("all_reduce", [of(rank)], [SUM]),
        Call("all_gather_into_tensor", [of(rank)], [of(0) + of(1) + of(2)]),
        Call("reduce_scatter_tensor", [of(rank)], [[SUM[rank]]]),
        Call("all_to_all_single", [of(rank)], [[rank, 10 + rank, 20 + rank]]),
    ]


def test_a_call_that_outlives_the_step_is_reported_and_not_waited_for(calls):
    dump = tensortap.load(calls.folder / "unfinished/step0/rank0")
    assert [values(record, "output") for record in dump] == [[]]
    assert any("still running" in what for what in dump.unseen)


def test_training_keeps_its_bits_and_its_number_of_collectives(training):
    for returned in training.returned:
        assert all(run["collectives"] > 0 for run in returned["off"].values())
        assert returned["L0"] == returned["mix"] == returned["off"]


@pytest.mark.parametrize("run", ["ddp", "hooked", "checkpointed"])
def test_ddp_buckets_hold_local_gradients_before_and_their_sum_after(training, level, run):
    ranks = [training.collectives(f"{level}/{run}", rank, step=1) for rank in range(2)]
    assert attribute(ranks[0], "sequence") == attribute(ranks[1], "sequence")
    buckets = [pair for pair in zip(*ranks) if name_of(pair[0]) == "all_reduce"]
    assert len(buckets) > 1
    for first, second in buckets:
        assert first.phase == "backward"
        assert first["input.0"].hash != second["input.0"].hash
        assert first["output.0"].hash == second["output.0"].hash
        assert first["output.0"].norm > 0
        assert first["output.0"].mean == pytest.approx(first["input.0"].mean + second["input.0"].mean, abs=1e-7)


@needs_fsdp
def test_fsdp_gathers_and_scatters_are_recorded(training, level):
    ranks = [training.collectives(f"{level}/fsdp", rank) for rank in range(2)]
    names = [name_of(record) for record in ranks[0]]
    assert (names.count("all_gather_into_tensor"), names.count("reduce_scatter_tensor")) == (7, 4)
    for first, second in zip(*ranks):
        before, after = (sum(record[name].mean for record in (first, second)) for name in ("input.0", "output.0"))
        if name_of(first) == "all_gather_into_tensor":
            assert first["output.0"].hash == second["output.0"].hash
        # Older gloo sums here when it is asked for the mean.
        elif first["attributes.reduction"].scalar == "sum" or torch.__version__ < "2.8":
            after /= 2
        assert after == pytest.approx(before, abs=1e-7)


@pytest.mark.parametrize("run", ["tensor_parallel", FSDP])
def test_a_dtensor_gives_its_local_shard_and_placement(training, level, run):
    dump = tensortap.load(training.folder / level / run)
    shards = [dump.find("Optimizer.SGD", 0, rank)[0]["output.blocks.0.up.weight"] for rank in range(2)]
    assert shards[0].hash != shards[1].hash
    for shard in shards:
        assert (shard.shape, shard.layout) == ((64, 64), "DTensor [128, 64] [Shard(dim=0)] [0, 1]")


def test_compare_names_the_rank_and_module_of_a_fault(training, level):
    culprit = tensortap.compare(training.folder / level / "ddp_fault", training.folder / level / "ddp").culprit
    assert (culprit.step, culprit.rank, culprit.module, culprit.phase) == (0, 1, "module.blocks.1.act", "forward")


@pytest.mark.parametrize("run", ["ddp", "tensor_parallel", "pipeline", FSDP])
def test_a_clean_bf16_run_is_within_noise(training, level, run):
    answer = tensortap.compare(training.folder / level / f"{run}_bf16", training.folder / level / run)
    assert answer.verdict == "within_noise", answer.culprit or answer.missing
