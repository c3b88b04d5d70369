import csv
import json
import math
from pathlib import Path

import pytest

STEPS = range(1, 21)


def loss(step):
    return 1 + 4 / math.sqrt(step)


def broken(step):
    return loss(step) * (1.05 if step >= 12 else 1)


def verl(value, steps=STEPS, extra=""):
    fields = "actor/loss:np.float64({}) - val-core/a:b/mean@1:0.5 - actor/lr:1e-06 - timing_s/step:{}"
    prefix = "Training Progress:  5%|#  | 1/20 [00:49<15:43]\x1b[36m(TaskRunner pid=7)\x1b[0m "
    return "".join(f"{prefix}step:{s} - {fields.format(value(s), len(value.__name__))}{extra}\n" for s in steps)


def old_verl(value, steps=STEPS):
    return "".join(f"(main_task pid=7) step:{s} - actor/loss:{value(s):.3f} - actor/lr:0.000\r\n" for s in steps)


def verl_file(value, steps=STEPS):
    lines = (json.dumps({"step": s, "data": {"actor/loss": value(s), "perf/mfu": 0.3}}) for s in steps)
    return "\n".join(lines).replace("NaN", "null")


def megatron(value, steps=STEPS):
    return "".join(
        f"[default7]: [2026-01-05 08:00:01] iteration {s:8d}/{20:8d} | consumed samples: {8 * s:12d} | "
        f"elapsed time per iteration (ms): {len(value.__name__)}.3 | throughput per GPU (TFLOP/s/GPU): 9.1 | "
        f"learning rate: 1.000000E-04 | lm loss: {value(s):.6E} | loss scale: 1.0 | grad norm: 2.772 |\n"
        for s in steps
    )


def entry(value, step):
    return {"loss": value(step), "grad_norm": 2.772, "learning_rate": 1e-4, "epoch": step / 20}


def trainer_5(value, steps=STEPS):
    bar = "\r{0:3d}%|###   | {1}/20 [00:01<00:09,  9.1it/s]".format
    dicts = ((s, {k: f"{v:.4g}" for k, v in entry(value, s).items()}) for s in steps)
    lines = (f"{bar(5 * s, s - 1)}\r      \r{printed}\n{bar(5 * s, s)}" for s, printed in dicts)
    return "".join(lines) + "{'train_runtime': '9.1', 'train_loss': '2.1', 'epoch': '1'}\n"


def trainer_4(value, steps=STEPS):
    return "".join(f"{ {**entry(value, s), 'loss': round(value(s), 4)} }\n" for s in steps)


def trainer_state(value, steps=STEPS):
    history = [{**entry(value, s), "step": s} for s in steps]
    return json.dumps({"epoch": 1.0, "global_step": 20, "log_history": history}, indent=2)


@pytest.fixture
def curves(cli):
    def run(target, golden, *flags, status):
        Path("target").write_bytes(target.encode())
        Path("golden").write_bytes(golden.encode())
        answer = cli("curves", "target", "golden", "--json", *flags, status=status).answer
        return {**answer, "by_name": {metric["name"]: metric for metric in answer.get("metrics", [])}}

    return run


FORMATS = [verl, old_verl, verl_file, megatron, trainer_5, trainer_4, trainer_state]


@pytest.mark.parametrize("write", FORMATS)
def test_first_step_and_size(curves, write):
    answer = curves(write(broken), write(loss), status=1)
    assert (answer["verdict"], answer["first_step"]) == ("diverged", 12)
    parted = [metric for metric in answer["metrics"] if metric["parts"] and metric["judged"]]
    assert [metric["name"][-4:] for metric in parted] == ["loss"]
    assert parted[0]["parts"]["relative"] == pytest.approx(0.05, abs=1e-3)
    assert [point["value"] for point in parted[0]["golden"]] == pytest.approx([loss(s) for s in STEPS], abs=1e-3)


@pytest.mark.parametrize("write", FORMATS)
def test_speed_stays_out_of_the_verdict(curves, write):
    assert curves(write(lambda step: loss(step)), write(loss), status=0)["verdict"] == "identical"


@pytest.mark.parametrize("write", FORMATS)
def test_nan_parts(curves, write):
    answer = curves(write(lambda step: math.nan if step > 6 else loss(step)), write(loss), status=1)
    assert (answer["first_step"], answer["metrics"][0]["parts"]["target"]) == (7, "nan")


def test_a_nan_after_the_curves_have_parted_is_named(cli):
    Path("target").write_text(verl(lambda step: math.nan if step > 15 else broken(step)))
    Path("golden").write_text(verl(loss))
    assert "actor/loss is NaN or Inf in one log at step 16" in cli("curves", "target", "golden", status=1).stdout


@pytest.mark.parametrize("write", FORMATS)
def test_a_run_that_stopped_early_does_not_agree(curves, write):
    assert curves(write(loss, STEPS[:15]), write(loss), status=3)["gaps"]
    assert curves(write(loss), write(loss, STEPS[:15]), status=3)["gaps"]
    curves(write(loss, STEPS[:15]), write(loss), "--steps", "1-15", status=0)


@pytest.mark.parametrize("write", [verl, megatron, trainer_5, trainer_4])
def test_the_resumed_run_counts(curves, write):
    curves(write(broken, STEPS[:16]) + write(loss, STEPS[10:]), write(loss), status=0)
    curves(write(loss) + write(loss, STEPS[10:11]) + write(broken, STEPS[11:14]), write(loss), status=1)


def test_what_an_abandoned_attempt_logged_later_is_dropped(curves):
    answer = curves(verl_file(broken) + "\n" + verl_file(loss, STEPS[10:14]), verl_file(loss), status=3)
    assert answer["gaps"] == ["the target log lacks 6 steps from 15 to 20 of actor/loss"]
    assert "repeats steps from 12 on" in answer["notes"][0]


@pytest.mark.parametrize("write", [megatron, trainer_5, trainer_4, trainer_state])
def test_a_loss_logged_less_often_is_a_mean(curves, write):
    def mean_of(value):
        return lambda step: sum(map(value, range(step - 3, step + 1))) / 4

    curves(write(mean_of(loss), STEPS[3::4]), write(loss), status=0)
    assert curves(write(mean_of(broken), STEPS[3::4]), write(loss), status=1)["first_step"] == 12
    assert curves(write(mean_of(loss), STEPS[3::4]), write(loss, STEPS[2:]), status=3)["gaps"]


def test_a_hole_is_no_logging_interval(curves):
    curves(verl(loss, STEPS[4::5]), verl(loss), status=0)
    assert "lacks step 9 " in curves(verl(loss, [s for s in STEPS if s != 9]), verl(loss), status=3)["gaps"][0]
    assert "share no step" in curves(verl(loss, STEPS[::2]), verl(loss, STEPS[1::2]), status=3)["gaps"][0]


def test_a_metric_of_one_log_only(curves):
    logs = verl(loss, extra=" - actor/kl:0.1"), verl(loss)
    assert curves(*logs, status=3)["gaps"] == ["the golden log has no actor/kl"]
    curves(*logs, "--metric", "loss", status=0)
    assert "no metric's name holds" in curves(*logs, "--metric", "los5", status=2)["error"]
    curves("step:1 - timing_s/step:1\n", "step:1 - timing_s/step:1\n", status=3)


def test_printed_precision(curves):
    exact = "step:1 - a:0.00149 - lr:1e-06\n"
    answer = curves("step:1 - a:0.001 - lr:0.000\n", exact, "--rtol", "0", "--atol", "0", status=0)
    assert answer["verdict"] == "identical"
    assert "too few digits" in answer["notes"][0]
    assert curves("step:1 - a:0.001\n", "step:1 - a:0.002\n", status=0)["verdict"] == "within_tolerance"
    curves("step:1 - a:0.001\n", "step:1 - a:0.003\n", status=1)
    curves("step:1 - a:0.001 - lr:1e-06\n", exact, status=1)
    curves(trainer_5(loss), trainer_state(loss), "--rtol", "0", "--atol", "0", status=0)


def test_tolerance(curves):
    logs = verl(lambda step: loss(step) * (1.002 if step > 4 else 1)), verl(loss)
    answer = curves(*logs, status=0)
    assert (answer["verdict"], answer["by_name"]["actor/loss"]["first_difference"]["step"]) == ("within_tolerance", 5)
    assert curves(*logs, "--rtol", "0.001", status=1)["first_step"] == 5
    curves("step:1 - kl:1e-09\n", "step:1 - kl:3e-09\n", status=0)
    curves("step:1 - actor/lr:1e-07\n", "step:1 - actor/lr:2e-07\n", status=1)
    curves(verl(lambda step: step - 10.001), verl(lambda step: step - 10.0001), status=0)


def test_nan_in_both_logs_is_said(curves):
    assert "NaN or infinite in both" in curves("step:1 - a:nan\n", "step:1 - a:nan\n", status=0)["notes"][0]


def test_steps_of_printed_dicts(curves):
    steps = STEPS[1::2]
    assert curves(trainer_5(broken, steps), trainer_5(loss, steps), status=1)["first_step"] == 12
    assert curves(trainer_4(broken, steps), trainer_state(loss, steps), status=1)["first_step"] == 12
    late = "100%|######| 20/20 [00:09<00:00,  9.1it/s]\n"
    answer = curves(late + trainer_4(broken, steps) + late, trainer_4(loss, steps), status=1)
    assert (answer["axis"], answer["first_step"]) == ("entry", 6)
    assert "trainer_state.json" in curves(trainer_4(loss), megatron(loss), status=2)["error"]


def test_two_trainers(curves):
    assert curves(megatron(broken), trainer_state(loss), status=1)["by_name"]["loss"]["parts"]["step"] == 12


def test_evaluation(curves):
    line = " validation loss at iteration 20 | lm loss value: {}E+00 | lm loss PPL: 7.389056E+00 |\n".format
    answer = curves(megatron(loss) + line("2.100000"), megatron(loss) + line("2.000000"), status=1)
    assert (answer["first_step"], answer["metrics"][0]["name"]) == (20, "validation lm loss value")
    line = "{{'eval_loss': {0}, 'eval_runtime': {0}, 'epoch': 1.0}}\n".format
    answer = curves(trainer_4(loss) + line(2.1), trainer_4(loss) + line(2.0), status=1)
    assert (answer["first_step"], answer["metrics"][0]["name"]) == (20, "eval_loss")


def test_terminal_and_csv(cli):
    Path("a").write_text("step:1 - =x:-2.0 - perf/mfu:1\nstep:2 - =x:-3.0Saving to: 4\nstep:3 - =x:1.0\n")
    Path("b").write_text("step:1 - =x:-2.0 - perf/mfu:2\nstep:2 - =x:-2.0\n")
    text = cli("curves", "a", "b", "-o", "out", status=1).stdout
    assert "The curves part at step 2" in text
    assert "=x at step 2: -3.0 | -2.0, off by 50 %" in text
    assert list(csv.reader(Path("out/curves.csv").read_text(encoding="utf-8-sig").splitlines())) == [
        ["metric", "step", "target", "golden", "difference", "relative_difference", "result"],
        ["'=x", "1", "-2", "-2", "0", "0", "same"],
        ["'=x", "2", "-3", "-2", "-1", "0.5", "parted"],
        ["'=x", "3", "1", "", "", "", "not_compared"],
        ["perf/mfu", "1", "1", "2", "-1", "0.5", "not_judged"],
    ]


def test_logs_without_metrics(curves):
    assert "holds no per-step metrics" in curves("saved global_step:3 - a:1\n", verl(loss), status=2)["error"]
    assert "not a whole" in curves(trainer_state(loss)[:-40], trainer_state(loss), status=2)["error"]
