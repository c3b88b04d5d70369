"""msprobe's own probe, preloaded into the same stand-in, is an independent witness."""

import csv
import json
from pathlib import Path

import pytest
from dumps import MSPROBES_PROBE, needs_msprobe, tensors, with_msprobes_config, write_config

pytestmark = needs_msprobe


def both(stand_in, arguments, their_preparation="", **keys):
    write_config(dump_enable=True, filter_level=0, **keys)
    ours = with_msprobes_config(stand_in(), arguments, output="ours")
    return ours, with_msprobes_config(stand_in(), f"{their_preparation} {arguments}", MSPROBES_PROBE, "theirs")


def our_tensors(run):
    def file(name):
        return "after/outtensor" if name.startswith(("output", "buffers.written")) else "before/intensor"

    return {
        f"{token}/{path}/{file(name)}{name.split('.')[-1]}.bin": value
        for token in run.tokens
        for path, record in run.operations(token).items()
        for name, value in tensors(record).items()
    }


def files(process):
    return {str(path.relative_to(process)): path.read_bytes() for path in process.rglob("*.bin")}


@pytest.mark.parametrize(
    ("arguments", "keys"),
    [
        ("--w8a8 prefill decode decode prefill", {"exec_range": "0,1", "save_child": True}),
        ("", {"exec_range": "0,0,2,2"}),
        ("", {"ids": "3_0,9_1", "op_name": "LinearNo", "save_child": True}),
        ("", {"ids": "3_0,9_1", "op_name": "rmsnorm,Split"}),
    ],
)
def test_both_probes_capture_the_same_tensors_with_the_same_bytes(cli, stand_in, arguments, keys):
    ours, theirs = both(stand_in, arguments, **keys)
    cli("export", ours.root, "-o", "exported", "--format", "atb", status=0)
    expected, found = files(theirs.process), files(Path("exported/msit_dump/tensors", ours.process.name))
    assert len(expected) > 50 and found.keys() == expected.keys()
    assert [name for name in expected if found[name] != expected[name]] == []
    assert ours.copies == theirs.copies


def test_both_probes_give_the_same_statistics_and_topology(stand_in):
    # msprobe's threads race to create this file, and may lose rows then. To one that exists, they only append.
    folder = "theirs/atb_dump_data/data/0_$PPID/0"
    create = f"'run:umask 027; mkdir -p {folder}; touch {folder}/statistic.csv'"
    ours, theirs = both(stand_in, "prefill decode", create, task="statistics")
    found = {name.split("_")[0] + name.split("/")[-1]: value for name, value in our_tensors(ours).items()}
    with (theirs.process / "0/statistic.csv").open() as file:
        rows = list(csv.reader(file))
    assert len(rows) == len(found) > 100
    for *_, operation, side, index, _, _, _, largest, smallest, mean, norm, _ in rows:
        value = found[f"0/{operation}{side.removesuffix('put')}tensor{index}.bin"]
        expected = [float(number) for number in [largest, smallest, mean, norm]]
        assert [value.max, value.min, value.mean, value.norm] == pytest.approx(expected, rel=1e-5, abs=1e-6)

    def documents(run, kind):
        return {path.name: json.loads(path.read_text()) for path in run.root.glob(f"info/{kind}/*/*.json")}

    assert len(documents(ours, "layer")) == 12 and documents(ours, "layer") == documents(theirs, "layer")
    models = documents(ours, "model")
    # msprobe leaves out the parameters of a model's own nodes.
    for model in models.values():
        model["nodes"] = [{key: node[key] for key in node.keys() - {"param"}} for node in model["nodes"]]
    assert len(models) == 2 and models == documents(theirs, "model")
