"""A dump leads no reader out of its folder, and nothing that the commands write is readable by everyone."""

import json
import os
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file

SAMPLE = Path(__file__).parent / "data/format_1"
SEEDS = Path(__file__).parents[1] / "compare/fuzz/seeds"
TOKEN = "tensors/0_7/2"
DUMPS = {
    "msprobe/mix": ["dump.json", "construct.json", "stack.json", "dump_tensor_data/x.pt"],
    "checkpoint/sharded": ["model.safetensors.index.json", "1.safetensors"],
    "msit_torch/token": ["model_tree.json", "0/root.a/output.pth", "0/root.b.0/input_0.pth"],
    "atb/token": [
        f"{TOKEN}/3_Decoder_layer/before/intensor0.bin",
        f"{TOKEN}/3_Decoder_layer/after/outtensor0.bin",
        f"{TOKEN}/statistic.csv",
        "layer/7/Decoder_layer_3.json",
        "model/7/M.json",
    ],
}


def lay_out(seed):
    for name, content in zip(DUMPS[seed], (SEEDS / seed).read_bytes().split(b"\n=====\n")):
        Path("dump", name).parent.mkdir(parents=True, exist_ok=True)
        Path("dump", name).write_bytes(content)


def assert_no_part_may_link_out(cli):
    assert "links out" not in cli("show", "dump", status=0).stdout
    for path in sorted(Path("dump").rglob("*")):
        path.rename("elsewhere")
        path.symlink_to(Path("elsewhere").absolute())
        done = cli("show", "dump")
        # ATB's operations are never looked for behind a link.
        assert "links out" in done.stdout + done.stderr or path.name == "3_Decoder_layer", path
        path.unlink()
        Path("elsewhere").rename(path)


@pytest.mark.parametrize("seed", DUMPS)
def test_links_out_of_other_tools_dumps(cli, seed):
    lay_out(seed)
    assert_no_part_may_link_out(cli)


@pytest.mark.parametrize("place", ["dump", "dump/actor_update", "dump/data"])
def test_links_out_of_our_dumps(cli, place):
    shutil.copytree(SAMPLE / "step0", f"{place}/step0")
    assert_no_part_may_link_out(cli)


def test_links_out_of_single_saves(cli):
    Path("dump/data/x/step0/rank0").mkdir(parents=True)
    shutil.copy(SEEDS / "tensors/a.npy", "dump/data/x/step0/rank0/x.npy")
    assert_no_part_may_link_out(cli)
    os.mkfifo("dump/data/x/step0/rank0/x.1.npy")
    assert "not a plain file" in cli("show", "dump", status=2).stdout


def test_export_copies_no_file_that_a_topology_links_to(cli):
    lay_out("atb/token")
    Path("private.json").write_text("{}")
    Path("dump/layer/7/Other_9.json").symlink_to("../../../private.json")
    assert "links out" in cli("export", "dump", "-o", "out", "--format", "atb", status=2).stderr
    assert not list(Path("out").rglob("Other_9.json"))


def test_links_that_are_given_or_stay_inside_are_followed(cli):
    shutil.copytree(SAMPLE / "step0", "dump/step0")
    Path("dump/step1").symlink_to("step0")
    Path("latest").symlink_to("dump")
    assert len(cli("show", "latest", "--json", status=0).answer["units"]) == 2
    Path("dump/step01").symlink_to("step0")
    assert "is step1/rank0 too" in cli("show", "dump", status=2).stderr


def test_a_model_in_hugging_faces_cache(cli):
    blobs, snapshot = Path("hub/models--a--b/blobs"), Path("hub/models--a--b/snapshots/0123")
    blobs.mkdir(parents=True)
    snapshot.mkdir(parents=True)
    save_file({"w": torch.ones(2)}, blobs / "1")
    (blobs / "2").write_text(json.dumps({"weight_map": {"w": "model-1.safetensors"}}))
    (snapshot / "model-1.safetensors").symlink_to("../../blobs/1")
    (snapshot / "model.safetensors.index.json").symlink_to("../../blobs/2")
    cli("compare", snapshot, snapshot / "model.safetensors.index.json", status=0)


@pytest.mark.parametrize(
    "command",
    [
        ["compare", SAMPLE, SAMPLE, "-o", "out"],
        ["compare", SAMPLE, SAMPLE, "-o", "out", "--xlsx"],
        ["advisor", "-i", SAMPLE, "-o", "out/advice"],
        ["llm", "compare", "-gp", "dump", "-mp", "dump", "-o", "out"],
        ["export", "dump", "-o", "out", "--format", "atb"],
        ["curves", SEEDS / "curves/verl", SEEDS / "curves/verl", "-o", "out"],
        ["config_check", "-vv", SEEDS / "verl_config/printed", "-o", "out"],
    ],
)
def test_no_output_is_world_readable(cli, command):
    lay_out("atb/token")
    cli(*command, umask=0o022)
    modes = {path: path.stat().st_mode & 0o007 for path in Path("out").rglob("*") if path.is_file()}
    assert set(modes.values()) == {0}, modes
