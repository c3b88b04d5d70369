"""What `compare` says of healthy pairs, planted faults and missing data."""

import csv
import shutil
import subprocess
from pathlib import Path

import pytest
import tensortap
import torch
import torch.nn.functional as F
import transformers
from models import decoder, features, mlp, record, tokens, train
from torch import nn

BF16 = torch.bfloat16


def compare():
    return tensortap.compare("target", "golden")


def blamed():
    culprit = compare().culprit
    return culprit and (culprit.module, culprit.phase, culprit.cause)


def versus(target, golden=None, inputs=tokens, **config):
    record(golden or decoder(), "golden", inputs(), **config)
    record(target, "target", inputs(), **config)
    return compare()


class WrongBackward(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        return x.clone()

    @staticmethod
    def backward(context, grad):
        return grad.roll(1, -1)


class Wrapped(nn.Module):
    def __init__(self, inner, function):
        super().__init__()
        self.inner, self.function = inner, function

    def forward(self, *args):
        return self.function(self.inner, *args)


def test_a_rerun_is_identical(cli):
    assert versus(decoder(), level="mix").verdict == "identical"
    answer = cli("compare", "-tp", "target", "-gp", "golden", "--json", status=0).answer
    assert answer["culprit"] is None and answer["coverage"]["paired"] > 500


@pytest.mark.parametrize("task", ["statistics", "tensor"])
@pytest.mark.parametrize("level", ["L0", "mix"])
@pytest.mark.parametrize(
    "options",
    [{"dtype": BF16}, {"dtype": torch.float16}, {"dtype": torch.float64}, {"reentrant": True}, {"reentrant": False}],
)
def test_rounding_and_checkpointing_are_no_divergence(options, level, task):
    assert versus(decoder(**options), level=level, task=task).verdict in ("within_noise", "identical")


@pytest.mark.parametrize("dtype", [torch.float32, BF16])
@pytest.mark.parametrize("level", ["L0", "mix"])
class TestPlantedFaults:
    def test_an_activation(self, dtype, level):
        model = decoder(dtype)
        model.blocks[1].act.forward = lambda x: F.silu(x)
        culprit = versus(model, level=level).culprit
        assert (culprit.module, culprit.phase) == ("blocks.1.act", "forward")
        assert culprit.operator == ("Aten.silu" if level == "mix" else None)
        assert ("F.silu(x)" if level == "mix" else "self.act(") in culprit.code

    def test_code_between_modules_is_the_parents(self, dtype, level):
        model = decoder(dtype)
        block = model.blocks[2]
        block.forward = lambda x: block.down(block.act(block.up(x + 9 * block.attention(block.norm(x)))))
        versus(model, level=level)
        assert blamed() == ("blocks.2", "forward", "computation")

    def test_a_backward_whose_input_has_other_readers(self, dtype, level):
        model = decoder(dtype)
        model.blocks[1].attention.k.register_forward_pre_hook(lambda _, args: WrongBackward.apply(args[0]))
        culprit = versus(model, level=level).culprit
        assert (culprit.module, culprit.phase) == ("blocks.1.attention.k", "backward")
        assert culprit.operator == ("Aten.roll" if level == "mix" else None)

    def test_one_weight(self, dtype, level):
        model = decoder(dtype)
        model.blocks[0].down.weight.data[[0, 1]] = model.blocks[0].down.weight.data[[1, 0]]
        assert "blocks.0.down.weight" in versus(model, level=level).culprit.reason
        assert blamed() == ("blocks.0.down", "forward", "weight")

    def test_an_overflow_in_the_residual_add(self, dtype, level):
        def make(dtype):
            linear = nn.Linear(8, 8, bias=False)
            nn.init.eye_(linear.weight)
            return nn.Sequential(Wrapped(linear, lambda inner, x: x.to(dtype) + inner(x.to(dtype)))).to(dtype)

        culprit = versus(make(torch.float16), make(dtype), lambda: torch.full((2, 8), 4e4), level=level).culprit
        assert (culprit.module, culprit.cause, culprit.operator) == (
            "0",
            "non_finite",
            "Aten.add" if level == "mix" else None,
        )


def test_a_scalar_too_small_to_show_at_the_module_is_found_at_its_operator():
    def make(epsilon, dtype):
        return Wrapped(mlp(), lambda inner, x: inner(x.to(dtype)) + (x[:, :4].square() * 1e-5 + epsilon).to(dtype)).to(
            dtype
        )

    culprit = versus(make(1e-5, BF16), make(1e-6, torch.float32), features, level="mix").culprit
    assert culprit.operator == "Aten.add" and "is 1e-5, and in the golden run 1e-6" in culprit.reason


def test_a_wrong_view_is_named():
    def make(start):
        return Wrapped(mlp(), lambda inner, x: inner(x)[:, start : start + 2].exp())

    assert versus(make(1), make(0), features, level="mix").culprit.operator == "Aten.slice"


def test_the_other_gelu_is_found_in_fp32_and_said_to_be_out_of_sight_in_bf16(cli):
    for dtype, status in ((torch.float32, 1), (BF16, 0)):
        model = decoder(dtype)
        model.blocks[1].act.approximate = "tanh"
        versus(model)
        text = cli("compare", "target", "golden", status=status).stdout
    assert "could go unseen" in text and compare().sensitivity["forward"] > 1e-3


def test_running_statistics_are_judged_though_training_does_not_read_them():
    def run(path, momentum):
        train(mlp().insert(1, nn.BatchNorm1d(16, momentum=momentum)), path, batch=features)

    run("golden", 0.1)
    run("target", 0.9)
    assert blamed() == ("1", "forward", "weight") and "running_" in compare().culprit.reason


def test_integers_that_no_flip_explains():
    def make(dtype, pick):
        return Wrapped(decoder(dtype).blocks[0], lambda inner, x: pick(inner(x.to(dtype)), -1))

    for path, model in (("golden", make(torch.float32, torch.argmax)), ("target", make(BF16, torch.argmin))):
        record(model, path, torch.randn(2, 40, 64), backward=False)
    assert compare().verdict == "diverged"


def test_a_well_fitted_regression_is_no_divergence():
    wanted = mlp()(features()).detach() + 0.002 * features(1)[:, :4]
    for path, dtype in (("golden", torch.float32), ("target", BF16)):
        model = mlp().to(dtype)
        with tensortap.capture(model, path):
            F.mse_loss(model(features().to(dtype)).float(), wanted).backward()
    assert compare().verdict == "within_noise"


def test_another_last_operator_outside_the_model_does_not_pass():
    for path, last in (("golden", F.silu), ("target", F.relu)):
        model = mlp()
        with torch.no_grad(), tensortap.capture(model, path, level="mix"):
            last(model(features()))
    assert compare().verdict == "undetermined"


def test_a_loss_outside_the_model():
    for path, temperature in (("golden", 0.7), ("target", 1.0)):
        model = mlp()
        with torch.no_grad(), tensortap.capture(model, path, level="mix"):
            (model(features()) / temperature).log_softmax(-1)
    assert blamed() == ("", "forward", "computation") and compare().culprit.operator == "Aten.div"


def test_different_inputs_and_different_weights_are_reported_as_that():
    record(decoder(), "golden", tokens())
    record(decoder(), "target", tokens(1))
    assert blamed()[2] == "input"
    record(decoder(), "target", tokens()[:, :9])
    assert blamed()[2] == "input"
    record(decoder(seed=1), "target", tokens())
    assert blamed()[2] == "weights_throughout"


@pytest.mark.parametrize("level", ["L0", "mix"])
def test_dropout_that_was_not_seeded_alike_is_named_with_the_remedy(level):
    for path, seed in (("golden", 1), ("target", 2), ("same", 1)):
        model = mlp().insert(1, nn.Dropout())
        torch.manual_seed(seed)
        record(model, path, features(), level=level)
    assert blamed() == ("1", "forward", "randomness") and "seed_all" in compare().culprit.reason
    assert tensortap.compare("same", "golden").verdict == "identical"


def test_a_wrong_activation_ranks_above_quantised_layers():
    model = decoder()
    for weight in (weight.data for weight in model.parameters() if weight.dim() == 2):
        step = weight.abs().max() / 127
        weight.copy_((weight / step).round() * step)
    assert versus(model).culprit.cause == "weights_throughout"
    model.blocks[2].act.forward = F.silu
    answer = versus(model)
    assert answer.culprit.module == answer.ranking[0]["module"] == "blocks.2.act"


def test_a_noise_run_replaces_the_model_of_rounding():
    def noisy(seed, size=0.02):
        model, generator = decoder(), torch.Generator().manual_seed(seed)
        for block in model.blocks:
            block.up.register_forward_hook(lambda _, __, y: y * (1 + size * torch.randn(y.shape, generator=generator)))
        return model

    def with_noise():
        return tensortap.compare("target", "golden", noise="good")

    record(noisy(1), "good", tokens())
    assert versus(noisy(2)).culprit.module == "blocks.0.up" and with_noise().verdict == "within_noise"
    model = noisy(2)
    model.blocks[2].act.forward = F.silu
    versus(model)
    assert with_noise().culprit.module == "blocks.2.act"

    record(decoder(BF16), "good", tokens())
    model = decoder(BF16)
    model.blocks[0].norm.register_forward_hook(lambda _, __, y: y + 0.016 * torch.randn_like(y))
    assert versus(model).verdict == "within_noise" and with_noise().culprit.module == "blocks.0.norm"


@pytest.mark.parametrize("side", ["target", "both"])
def test_with_only_msprobes_statistics_the_answer_says_that_it_is_weaker(cli, side):
    def answer(model):
        for path, made in (("target", model), ("golden", decoder())):
            train(made, f"own-{path}", steps=1)
            shutil.rmtree(path, ignore_errors=True)
            if side in (path, "both"):
                cli("export", f"own-{path}", "-o", path, "--format", "msprobe", status=0)
            else:
                shutil.copytree(f"own-{path}", path)
        return compare()

    clean = answer(decoder(BF16))
    assert clean.verdict == "within_noise" and clean.evidence == "statistics" and "weaker" in str(clean.notes)
    model = decoder(BF16)
    model.blocks[1].up.register_forward_hook(lambda _, __, y: y * 1.2)
    assert answer(model).culprit.module == "blocks.1.up"


def test_a_router_flip_is_reported_as_one():
    def make(dtype):
        torch.manual_seed(0)
        sizes = {"vocab_size": 97, "hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 4}
        config = transformers.MixtralConfig(**sizes, num_attention_heads=4, num_key_value_heads=2, num_local_experts=32)
        return Wrapped(transformers.MixtralForCausalLM(config).to(dtype), lambda inner, x: inner(x, labels=x).loss)

    answer = versus(make(BF16), make(torch.float32))
    assert "discrete flip" in str(answer) and (answer.culprit is None or answer.culprit.cause == "discrete_flip")


@pytest.mark.parametrize("task", ["statistics", "tensor"])
@pytest.mark.parametrize(("dtype", "fill"), [(torch.float16, -65504.0), (BF16, -torch.inf)])
def test_a_mask_with_another_fill_agrees_and_one_with_another_shape_does_not(task, dtype, fill):
    def make(dtype, fill, diagonal=1):
        return Wrapped(
            nn.Softmax(-1), lambda inner, x: inner(torch.full((9, 9), fill, dtype=dtype).triu(diagonal)) @ x.to(dtype)
        )

    golden, inputs = make(torch.float32, torch.finfo().min), lambda: torch.ones(9, 2, requires_grad=True)
    assert versus(make(dtype, fill), golden, inputs, task=task).verdict == "within_noise"
    assert versus(make(dtype, fill, 2), golden, inputs, task=task).verdict == "diverged"


def test_a_loss_scale_is_no_divergence():
    record(decoder(), "golden", tokens())
    model = decoder()
    with tensortap.capture(model, "target"):
        with torch.autocast("cpu", torch.float16):
            loss = model(tokens())
        (loss * 1024).backward()
    assert compare().verdict == "within_noise" and "loss scale" in compare().notes[0]


class TestUpdates:
    @pytest.mark.parametrize("config", [{}, {"level": "mix"}, {"step": [2]}])
    @pytest.mark.parametrize("dtype", [BF16, torch.float64])
    def test_drift_after_adam_steps_is_noise(self, dtype, config):
        train(decoder(), "golden", **config)
        train(decoder(dtype), "target", **config)
        assert compare().verdict == "within_noise"

    def test_another_learning_rate(self):
        train(decoder(), "golden")
        train(model := decoder(), "target", optimizer=torch.optim.AdamW(model.parameters(), lr=2e-3))
        assert blamed() == ("", "optimizer", "setting") and "lr" in compare().culprit.reason

    @pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
    def test_a_wrong_update(self, dtype):
        class Hasty(torch.optim.SGD):
            def step(self):
                super().step()
                super().step()

        train(model := decoder(), "golden", optimizer=torch.optim.SGD(model.parameters(), lr=0.1))
        train(model := decoder(dtype), "target", optimizer=Hasty(model.parameters(), lr=0.1))
        assert blamed() == ("", "optimizer", "update") and compare().culprit.step == 0

    def test_clipping_before_unscaling(self):
        for path, dtype, scale in (("golden", torch.float32, 1.0), ("target", torch.float16, 1024.0)):
            model = decoder()
            optimizer, scaler = torch.optim.SGD(model.parameters(), lr=0.1), torch.amp.GradScaler("cpu", scale)
            with tensortap.capture(model, path):
                with torch.autocast("cpu", torch.float16, enabled=dtype == torch.float16):
                    loss = model(tokens())
                scaler.scale(loss).backward()
                nn.utils.clip_grad_norm_(model.parameters(), 10.0)
                scaler.step(optimizer)
        assert blamed() == ("", "optimizer", "computation")

    def test_groups_in_another_order_agree_and_a_forgotten_layer_does_not(self):
        def run(path, *layers):
            model = mlp()
            groups = [{"params": model[layer].parameters(), "weight_decay": layer / 10} for layer in layers]
            train(model, path, 1, torch.optim.AdamW(groups), features)

        run("golden", 0, 2)
        run("target", 2, 0)
        assert compare().verdict == "within_noise"
        run("target", 0)
        assert compare().verdict in ("undetermined", "diverged")

    def test_a_fault_that_begins_in_a_later_step(self):
        train(decoder(), "golden")
        model, calls = decoder(BF16), iter(range(9))
        model.blocks[1].up.register_forward_hook(lambda _, __, y: y * 1.5 if next(calls) == 2 else y)
        train(model, "target")
        assert blamed()[0] == "blocks.1.up" and compare().culprit.step == 2


class TestMissingData:
    def test_a_warm_up_pass_and_an_empty_last_step_cost_only_their_rows(self):
        record(decoder(), "golden", tokens())
        model = decoder()
        with tensortap.capture(model, "target") as run:
            with torch.no_grad():
                model(tokens(5))
            model(tokens()).sum().backward()
            run.step()
        answer = compare()
        assert answer.verdict == "within_noise" and answer.coverage["target_only"] > 0 == answer.coverage["golden_only"]

    def test_a_step_on_one_side_only(self, cli):
        train(decoder(), "golden", steps=2)
        train(decoder(), "target", steps=1)
        for sides in (("target", "golden"), ("golden", "target")):
            assert "step1/rank0" in cli("compare", *sides, status=3).stdout
        cli("compare", "target/step0", "golden", status=0)

    def test_a_rank_on_one_side_only(self):
        record(decoder(), "golden", tokens())
        shutil.copytree("golden", "target")
        record(decoder(), "golden", tokens(), rank_id=1)
        assert compare().verdict == "undetermined"

    def test_backward_on_one_side_only(self):
        record(decoder(), "golden", tokens())
        record(decoder(), "target", tokens(), backward=False)
        assert compare().verdict == "undetermined"

    def test_fewer_calls_on_one_side(self):
        for path, calls in (("golden", 3), ("target", 2)):
            model = mlp()
            with torch.no_grad(), tensortap.capture(model, path):
                for seed in range(calls):
                    model(features(seed))
        assert compare().verdict == "undetermined"

    def test_a_filter_on_one_side_only(self):
        record(decoder(), "golden", tokens())
        record(decoder(), "target", tokens(), list=["blocks.1"])
        assert compare().verdict == "undetermined"

    def test_a_fault_before_the_recorded_part(self):
        model = decoder(BF16)
        assert versus(model, list=["blocks.2"]).verdict == "within_noise"
        model.blocks[0].register_forward_hook(lambda _, __, y: -y)
        assert versus(model, list=["blocks.2"]).culprit.cause == "upstream"

    def test_a_path_that_does_not_exist(self, cli):
        assert "absent: No such file" in cli("compare", "absent", ".", "--json", status=2).answer["error"]


def test_the_csv_has_every_row_and_marks_where_the_error_began(cli):
    model = decoder()
    model.blocks[1].act.forward = F.silu
    answer = versus(model)
    assert "models.py:" in cli("compare", "target", "golden", "-o", "report", status=1).stdout
    with next(Path("report").glob("*.csv")).open() as file:
        rows = list(csv.DictReader(file))
    origins = [row["Origin"] for row in rows]
    first = origins.index("introduced")
    assert len(rows) == answer.coverage["paired"] and set(origins[:first]) == {"identical"}
    assert (
        rows[first]["NPU Name"] == "Module.blocks.1.act.GELU.forward.0.output.0" and origins[first + 1] == "inherited"
    )


def test_show_lists_records_and_stacks(cli):
    record(decoder(), "dump", tokens(), level="mix")
    listing = cli("show", "dump", "blocks.1.*LINEAR.forward", status=0).stdout
    assert listing.count("parameters.weight") == 6 and "blocks.0" not in listing
    stacks = cli("show", "dump", "linear", "--stack", status=0).stdout
    assert "return F.linear(" in stacks and "_call_impl" not in stacks
    assert stacks.count('record(decoder(), "dump"') == 1 < stacks.count("self.attention(")
    assert "no record matches" in cli("show", "dump", "absent", status=3).stdout
    assert subprocess.run("tensortap show dump '*' | head -1", shell=True, capture_output=True).stderr == b""
