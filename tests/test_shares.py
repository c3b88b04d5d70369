"""Selecting steps and ranks, and merging shares into the answer of the whole."""

import json
import math
import os
import shutil
from pathlib import Path

import pytest
import ray_cluster
import tensortap
import torch
from conftest import ROOT
from models import data_of_page, features, mlp, train

RANKS, STEPS = 4, 3


def record_ranks(root, ranks=range(RANKS), factor=None, dtype=torch.float32):
    """With a `factor`, ranks 2 and 3 scale their activation by it in step 1."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("WORLD_SIZE", str(RANKS))
        for rank in ranks:
            patch.setenv("RANK", str(rank))
            model = mlp().to(dtype)
            factors = iter([1, factor if factor and rank >= 2 else 1, 1])
            model[1].forward = lambda x, factors=factors: x.tanh() * next(factors)
            batches = [features(10 * rank + step).to(dtype) for step in range(STEPS)]
            train(model, root, STEPS, batch=batches.__getitem__)


@pytest.fixture(scope="module")
def recorded(tmp_path_factory):
    root = tmp_path_factory.mktemp("dumps")
    record_ranks(root / "golden")
    record_ranks(root / "clean", dtype=torch.float64)
    record_ranks(root / "faulty", factor=1.5)
    record_ranks(root / "infinite", factor=math.inf)
    shutil.copytree(root / "clean", root / "holed")
    for hole in ["step2/rank0", "step1/rank3", "step2/rank2"]:
        shutil.rmtree(root / "holed" / hole)
    return root


@pytest.fixture(autouse=True)
def dumps(recorded, in_a_scratch_folder):
    for dump in recorded.iterdir():
        Path(dump.name).symlink_to(dump)


@pytest.fixture
def ask(cli):
    return lambda *arguments, **options: cli("compare", "--no-rows", "--json", *arguments, **options).answer


@pytest.fixture
def save(ask):
    def run(target, *selections, golden="golden"):
        names = [f"shares/{target}{selection}" for selection in selections]
        for name, selection in zip(names, selections):
            ask(target, golden, *selection.split(), "--save-share", name, status=0)
        return names

    return run


def test_rank_and_step_select():
    assert tensortap.compare("faulty", "golden", rank=[0, "1"]).verdict == "identical"
    assert tensortap.compare("faulty", "golden", step=0).notes == ["only 4 of the 12 rank folders were compared"]
    answer = tensortap.compare("faulty", "golden", "rows", rank="0,3-9", step=range(1, 3))
    assert (answer.culprit.step, answer.culprit.rank, answer.culprit.module) == (1, 3, "1")
    assert [Path(report).name.split("_")[2] for report in answer.reports] == ["rank0", "rank3"]


def test_a_selection_of_nothing_does_not_pass(ask):
    assert "select 0 of the 12" in ask("golden", "golden", "--rank", 7, status=3)["missing"][0]
    assert "--step" in ask("golden", "golden", "--step", "5-2", status=2)["error"]


@pytest.mark.parametrize(
    ("target", "verdict"),
    [("clean", "within_noise"), ("faulty", "diverged"), ("infinite", "diverged"), ("holed", "undetermined")],
)
@pytest.mark.parametrize(
    "selections",
    [
        ["--rank 0,2", "--rank 1", "--rank 3"],
        ["--step 0", "--step 1", "--step 2"],
        ["--rank 0-1", "--rank 2-3 --step 0,2", "--rank 2-3 --step 1"],
    ],
    ids=["ranks", "steps", "both"],
)
def test_shares_merge_into_the_whole_in_any_order(ask, save, target, verdict, selections):
    whole, shares = ask(target, "golden"), save(target, *selections)
    assert whole["verdict"] == verdict
    assert ask("--merge", *shares) == ask("--merge", *reversed(shares)) == whole


def test_a_merge_that_lacks_a_share_does_not_pass(ask, save):
    shares = save("faulty", "--rank 0", "--rank 1")
    assert ask("--merge", *shares, status=3)["missing"] == [
        "steps or ranks that no share holds: step0/rank2, and 5 more"
    ]
    assert ask("--rank", "0-1", "--merge", *shares, status=0)["verdict"] == "identical"


def test_a_merge_that_lacks_a_node_does_not_pass(ask, save):
    record_ranks("here", ranks=[0, 1])
    (missing,) = ask("--merge", *save("here", "", golden="here"), status=3)["missing"]
    assert missing.endswith("rank2, and 1 more")


def test_a_merge_refuses_shares_that_do_not_fit(ask, save):
    Path("names.yaml").write_text("a: b")
    first, overlapping, mapped = save("clean", "--rank 0-1", "--rank 1-3", "--rank 2-3 -cm names.yaml")
    Path("cut").write_bytes(Path(first).read_bytes()[:-9])
    problems = {
        first: "step0/rank0 is in",
        overlapping: "step0/rank1 is in",
        mapped: "other mappings",
        "cut": "cut short",
        "names.yaml": "--save-share",
    }
    for second, problem in problems.items():
        assert problem in ask("--merge", first, second, status=2)["error"]


@pytest.mark.parametrize("target", ["faulty", "holed"])
def test_neither_threads_nor_directory_order_matter(cli, target):
    def outcome(threads, reverse):
        # Directories list in the order of creation, or by a hash of names, which strangers disturb.
        folder = Path(f"copy{threads}")
        for side in (target, "golden"):
            for number, rank in enumerate(sorted(Path(side).glob("step*/rank*"), reverse=reverse)):
                shutil.copytree(rank, folder / rank)
                (folder / rank.parent / f"stranger{threads * number}").mkdir()
        environment = {**os.environ, "RAYON_NUM_THREADS": str(threads)}
        answer = cli("compare", target, "golden", "--json", cwd=folder, env=environment).answer
        page = {**data_of_page(folder / answer["page"]), "answer": None}
        return [(folder / report).read_bytes() for report in answer.pop("reports")], answer, page

    rows, answer, page = outcome(1, reverse=False)
    assert len(rows) == RANKS
    assert outcome(3, reverse=True) == outcome(16, reverse=False) == (rows, answer, page)


def test_the_ray_example_gathers_each_nodes_ranks(ask, python):
    pytest.importorskip("ray")
    for node, ranks in [("a", "01"), ("b", "23")]:
        for side in ("faulty", "golden"):
            for rank in Path(side).glob(f"step*/rank[{ranks}]"):
                shutil.copytree(rank, node / rank)
    Path("empty").mkdir()
    # A node's working folder stands for its own disk.
    disks = [Path(disk).resolve() for disk in ["empty", "a", "b"]]
    with ray_cluster.running(Path.cwd(), disks, os.environ, num_cpus=0) as environment:
        flags = ["--no-rows", "--json", "--address", environment["RAY_ADDRESS"]]
        example = (ROOT / "examples/compare_with_ray.py").read_text()
        done = python(example, "faulty", "golden", *flags, status=1, env=environment)
    assert json.loads(done.stdout.splitlines()[-1]) == ask("faulty", "golden")
