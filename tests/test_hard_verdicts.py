"""Pairs of runs in which a fault could pass unseen, or be put in the wrong place."""

import csv
import json
from pathlib import Path

import pytest
import tensortap
import torch
import torch.nn.functional as F
from models import Calls, decoder, features, mlp, record, tokens, train
from torch import nn


def compare():
    return tensortap.compare("target", "golden")


def introduced():
    (report,) = tensortap.compare("target", "golden", output="out").reports
    with Path(report).open() as file:
        return [row["NPU Name"] for row in csv.DictReader(file) if row["Origin"] == "introduced"]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_an_error_that_a_huge_element_hides_for_a_while_is_introduced_once(dtype):
    def make(dtype, act):
        def forward(self, x):
            # As in a trained model, one token is far larger than the rest until a norm layer evens them out.
            x = x.to(dtype) * torch.tensor([3e3, 1, 1, 1, 1, 1], dtype=dtype)[:, None]
            x = x + self.act(self.up(self.first(x)))
            return self.last(self.second(x))

        torch.manual_seed(0)
        norms = {"first": nn.LayerNorm(8), "second": nn.RMSNorm(8)}
        return Calls(forward, up=nn.Linear(8, 8), act=act, last=nn.Linear(8, 8), **norms).to(dtype)

    record(make(torch.float32, nn.GELU()), "golden", features())
    record(make(dtype, nn.Tanh()), "target", features())
    assert introduced() == ["Module.act.Tanh.forward.0.output.0"]


def test_a_larger_second_fault_is_introduced_too():
    record(decoder(), "golden", tokens())
    model = decoder()
    model.blocks[0].up.register_forward_hook(lambda _, __, y: y * 1.001)
    model.blocks[2].up.register_forward_hook(lambda _, __, y: y * 2)
    record(model, "target", tokens())
    assert introduced() == [f"Module.blocks.{block}.up.Linear.forward.0.output.0" for block in (0, 2)]


def run_forward(path, function, *args, **kwargs):
    model = Calls(function, body=mlp())
    with torch.no_grad(), tensortap.capture(model, path):
        model(*args, **kwargs)


@pytest.mark.parametrize(("factor", "verdict"), [(1, "identical"), (2, "diverged")])
def test_a_result_by_name_pairs_with_one_by_position(factor, verdict):
    run_forward("golden", lambda self, x: {"logits": self.body(x) * 1}, features())
    run_forward("target", lambda self, x: (self.body(x) * factor,), features())
    assert compare().verdict == verdict


def test_results_that_cannot_be_paired_do_not_pass():
    run_forward("golden", lambda self, x: {"logits": self.body(x) * 1}, features())
    run_forward("target", lambda self, x: {"scores": self.body(x) * 2}, features())
    assert compare().verdict == "undetermined" and "have no output in common" in compare().missing[0]


def test_other_data_is_named_though_one_run_passes_it_by_name():
    run_forward("golden", lambda self, x: self.body(x), features())
    run_forward("target", lambda self, x: self.body(x), x=features(1))
    assert compare().culprit.cause == "input"


def test_a_gradient_that_could_not_be_read_does_not_pass():
    for path, sparse in (("golden", False), ("target", True)):
        torch.manual_seed(0)
        record(nn.Sequential(nn.Embedding(97, 8, sparse=sparse)), path, tokens())
    assert compare().verdict == "undetermined"


def test_integers_that_are_all_off_by_one_are_no_flip():
    for path, dtype, shift in (("golden", torch.float64, 0), ("target", torch.float32, 1)):
        torch.manual_seed(0)
        model = Calls(lambda self, x, shift=shift: self.head(x).argmax(-1) + shift, head=nn.Linear(8, 97)).to(dtype)
        record(model, path, torch.cat([features(seed) for seed in range(9)]).to(dtype), backward=False)
    assert (compare().culprit.module, compare().culprit.cause) == ("", "computation")


@pytest.mark.parametrize(
    ("work", "cause", "operator"),
    [
        (lambda x, knob: x[(torch.arange(6) + knob) % 6], "computation", "Aten.add"),
        (lambda x, knob: x + torch.arange(knob, knob + 8, dtype=torch.float32), "computation", "Aten.arange"),
        (lambda x, knob: x * torch.full((8,), knob + 1.0), "computation", "Aten.full"),
        (lambda x, knob: torch.manual_seed(knob) and F.dropout(x), "randomness", "Aten.bernoulli_"),
        (lambda x, knob: torch.manual_seed(knob) and x[torch.randperm(6)], "randomness", "Aten.randperm"),
    ],
)
def test_without_modules_a_fault_in_indices_constants_or_chance_is_found(work, cause, operator):
    for path, knob in (("golden", 0), ("target", 1)):
        x = features()
        with tensortap.capture(mlp(), path, level="L1"):
            work(x, knob).tanh()
    assert compare().culprit.cause == cause and compare().culprit.name.startswith(operator)


def test_where_no_collective_is_recorded_the_rank_that_parts_first_is_named():
    for path, fault in (("golden", 1), ("target", 2)):
        for rank in (0, 1):

            def forward(self, x, rank=rank, fault=fault):
                hidden = self.body(x)
                # Stands for an all-reduce in a custom kernel, which brings rank 1's error to rank 0.
                return self.after(hidden if rank else hidden * fault)

            model = Calls(forward, body=mlp(), after=nn.Tanh())
            model.body[1].register_forward_hook(lambda _, __, y, factor=fault**rank: y * factor)
            record(model, path, features(), rank_id=rank)
    assert (compare().culprit.rank, compare().culprit.module) == (1, "body.1")


def test_a_checksum_alone_is_not_compared_with_statistics():
    tensor = {"type": "torch.Tensor", "dtype": "torch.float32", "shape": [4]}
    statistics = {"Max": 1.0, "Min": 0.0, "Mean": 0.5, "Norm": 1.2}
    for path, known in (("golden", statistics), ("target", {"md5": "0badf00d"})):
        Path(path, "step0/rank0").mkdir(parents=True)
        data = {"Module.fc.Linear.forward.0": {"input_args": [], "output": [tensor | known]}}
        Path(path, "step0/rank0/dump.json").write_text(json.dumps({"task": "statistics", "level": "L0", "data": data}))
    assert compare().verdict == "undetermined"


def test_it_says_when_both_runs_give_nan():
    for path in ("golden", "target"):
        run_forward(path, lambda self, x: self.body(x.log()), features())
    assert "both runs give NaN" in compare().notes[0]


@pytest.mark.parametrize("task", ["statistics", "tensor"])
def test_a_batch_in_another_order(task):
    record(decoder(), "golden", tokens(), task=task)
    record(decoder(), "target", tokens().flip(0), task=task)
    assert "in another order" in str(compare().culprit.reason if task == "statistics" else compare().notes)


def test_a_share_is_not_world_readable(cli):
    record(mlp(), "golden", features())
    cli("compare", "golden", "golden", "--no-rows", "--save-share", "share", status=0)
    assert Path("share").stat().st_mode & 0o007 == 0


def test_a_nan_counts_where_no_error_is_known_to_be_too_large():
    for path, factor in (("golden", 1), ("target", torch.nan)):
        # `scale` is never called, so only the optimizer shows its gradient.
        model = Calls(lambda self, x: self.body(x) * self.scale.weight, body=mlp(), scale=nn.Linear(1, 1))
        model.scale.weight.register_hook(lambda gradient, factor=factor: gradient * factor)
        train(model, path, steps=1, batch=features)
    assert compare().culprit.cause == "non_finite" and "scale.weight" in compare().culprit.value


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(("factor", "verdict"), [(1, "within_noise"), (2, "diverged")])
def test_the_gradient_of_a_matrix_whose_module_is_never_called(dtype, factor, verdict):
    for path, dtype_, factor_ in (("golden", torch.float64, 1), ("target", dtype, factor)):
        torch.manual_seed(0)
        model = Calls(lambda self, x: self.attention(x, x, x)[0], attention=nn.MultiheadAttention(8, 2)).to(dtype_)
        model.attention.out_proj.weight.register_hook(lambda gradient, factor=factor_: gradient * factor)
        train(model, path, steps=1, batch=lambda step, dtype=dtype_: features(step).to(dtype))
    assert compare().verdict == verdict and (factor == 1 or "out_proj.weight" in compare().culprit.value)


def test_weights_that_a_fault_in_backward_moves_apart_rank_no_module():
    for path, factor in (("golden", 1), ("target", -1)):
        model = decoder()
        model.blocks[1].up.weight.register_hook(lambda gradient, factor=factor: gradient * factor)
        train(model, path)
    assert compare().culprit.module == "blocks.1.up" and not compare().ranking


def test_a_saved_count_is_not_rounded():
    for name, count in (("a.pt", 10**9), ("b.pt", 10**9 + 512)):
        torch.save({"weight": features(), "consumed_tokens": count}, name)
    assert tensortap.compare("a.pt", "b.pt").culprit.name == "consumed_tokens"


def test_a_saved_tensor_on_one_side_only_does_not_pass():
    for path, keys in (("golden", "ab"), ("target", "a")):
        with tensortap.capture(None, path, level="debug") as run:
            run.save(dict.fromkeys(keys, features()), "both", False)
    assert compare().verdict == "undetermined" and "both.0.debug.output.0.b" in compare().missing[0]
