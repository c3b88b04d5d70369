"""The files with every row, msprobe's flags, and the Python entry points."""

import ast
import csv
import math
import shutil
import zlib
from pathlib import Path

import openpyxl
import pytest
import tensortap
import torch
from models import features, mlp, record
from tensortap.pytorch import compare_distributed
from torch import nn

FIRST = [f"{side} {what}" for what in ("Name", "Dtype", "Tensor Shape", "Requires_grad") for side in ("NPU", "Bench")]
LAST = ["Requires_grad Consistent", "Result", "Err_message", "NPU_Stack_Info"]
OURS = ["Relative L2 Error", "Expected Round-off", "Allowed Error", "Origin", "Step", "Module", "Phase"]
RED, YELLOW, NO_COLOUR = "FFFFC7CE", "FFFFEB9C", "00000000"


@pytest.fixture
def faulty():
    """The target's activation, module 1, is the wrong one."""
    wrong = mlp()
    wrong[1] = nn.Softsign()
    record(wrong, "target", features())
    record(mlp(), "golden", features())


class Passing(nn.Module):
    def forward(self, *values):
        return values[0] + 0


def read_csv(path):
    with Path(path).open(newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


def rows_of(targets, goldens, **config):
    """The row of each argument."""
    for path, values in [("target", targets), ("golden", goldens)]:
        record(Passing(), path, *values, backward=False, **config)
    rows = read_csv(tensortap.compare("target", "golden", "rows").reports[0])
    return [row for row in rows if ".input." in row["NPU Name"] + row["Bench Name"]]


def cells(row, *headers):
    return [row[header] for header in headers]


def test_statistics_columns_follow_their_formulas():
    (row,) = rows_of([torch.tensor([[3.0, -4.0]])], [torch.tensor([[2.0, 0.0]])])
    assert list(row)[:8] == FIRST
    assert list(row)[-11:] == LAST + OURS
    assert cells(row, *FIRST[2:]) == ["torch.float32"] * 2 + ["[1, 2]"] * 2 + ["False"] * 2
    assert cells(row, "Max diff", "Min diff", "Mean diff", "L2norm diff") == ["1", "-4", "-1.5", "3"]
    assert cells(row, "MaxRelativeErr", "MinRelativeErr", "MeanRelativeErr") == ["50.0%", "inf", "150.0%"]
    assert cells(row, "NPU l2norm", "Bench l2norm") == ["5", "2"]


@pytest.mark.parametrize(
    ("target", "golden", "difference", "maximum"),
    [
        (torch.tensor([math.nan, 1]), torch.tensor([math.nan, 2]), "0", "nan"),
        (torch.tensor([math.nan, 1]), torch.ones(2), "Nan", "nan"),
        (torch.ones(2), torch.tensor([math.inf, 1]), "-inf", "1"),
        (torch.tensor([True, False]), torch.tensor([False, False]), "Diff", "True"),
        (True, True, "0", "True"),
        (True, False, "Diff", "True"),
        ("mean", "sum", "Diff", "mean"),
        ("mean", "mean", "0", "mean"),
    ],
)
def test_special_cases_of_the_statistics(target, golden, difference, maximum):
    row = rows_of([torch.ones(1), target], [torch.ones(1), golden])[1]
    assert cells(row, "Max diff", "MaxRelativeErr", "NPU max") == [difference, difference, maximum]


def test_a_python_scalar_and_the_stack():
    tensor, scalar = rows_of([torch.ones(1), 2.5], [torch.ones(1), 2.5])
    assert cells(scalar, "NPU Dtype", "NPU Tensor Shape", "NPU Requires_grad") == ["<class 'float'>", "[]", "N/A"]
    assert cells(scalar, "NPU mean", "Requires_grad Consistent", "NPU_Stack_Info") == ["2.5", "True", "N/A"]
    innermost = ast.literal_eval(tensor["NPU_Stack_Info"])[0]
    assert "models.py, line" in innermost
    assert innermost.endswith("in record, \n result = model(*inputs)")


def test_tensor_columns_follow_their_formulas():
    golden = features().flatten()
    target = golden * (1 + torch.linspace(0, 0.01, len(golden)))
    row, single = rows_of([target, torch.tensor([3.0])], [golden, torch.tensor([2.0])], task="tensor")
    target, golden = target.double(), golden.double()
    ratios = ((target - golden) / golden).abs()
    expected = {
        "Cosine": round(torch.cosine_similarity(target, golden, dim=0).item(), 6),
        "EucDist": (target - golden).norm(),
        "MaxAbsErr": (target - golden).abs().max(),
        "MaxRelativeErr": ratios.max(),
        "One Thousandth Err Ratio": (ratios < 0.001).double().mean(),
        "Five Thousandths Err Ratio": (ratios < 0.005).double().mean(),
        "Relative L2 Error": (target - golden).norm() / golden.norm(),
    }
    assert {key: float(row[key]) for key in expected} == pytest.approx({k: float(v) for k, v in expected.items()})
    assert cells(single, "Cosine", "MaxAbsErr", "MaxRelativeErr") == ["unsupported", "1", "0.5"]
    assert list(row)[-12:] == [*LAST, "Data_name", *OURS]


def test_checksum_columns():
    x = features()
    tensor, scalar = rows_of([x, 7], [x, 7], summary_mode="md5")
    assert tensor["NPU MD5"] == tensor["BENCH MD5"] == f"{zlib.crc32(x.numpy().tobytes()):08x}"
    assert scalar["NPU MD5"] == f"{zlib.crc32(b'7'):08x}"


def test_unpaired_rows_of_both_sides_appear():
    x = torch.ones(2)
    _, target_only, golden_only = rows_of([x, {"a": x}], [x, {"b": x}])
    assert cells(target_only, "Bench Name", "Max diff", "Result", "Origin") == ["N/A", "N/A", "warning", "target only"]
    assert cells(golden_only, "NPU Name", "Max diff", "Result", "Origin") == ["N/A", "N/A", "warning", "golden only"]


def test_the_workbook_holds_the_cells_of_the_csv(faulty):
    rows = read_csv(tensortap.compare("target", "golden", "rows").reports[0])
    sheet = openpyxl.load_workbook(tensortap.compare("target", "golden", "rows", xlsx=True).reports[0]).active
    header, *body = sheet.iter_rows()
    assert [cell.value for cell in header] == list(rows[0])
    assert (sheet.freeze_panes, sheet.auto_filter.ref) == ("A2", sheet.dimensions)
    assert len(body) == len(rows)
    assert {row["Result"] for row in rows} == {"pass", "warning", "error"}
    for row, line in zip(rows, body):
        colour = {"pass": NO_COLOUR, "warning": YELLOW, "error": RED}[row["Result"]]
        assert line[0].fill.fgColor.rgb == colour
        for text, cell in zip(row.values(), line):
            if cell.value is not None and cell.data_type == "n":
                assert cell.value == pytest.approx(float(text[:-1]) / 100 if text.endswith("%") else float(text))
            else:
                assert (cell.value or "") == text


def test_a_full_sheet_goes_on_in_the_next(faulty, cli):
    names = [row["NPU Name"] for row in read_csv(tensortap.compare("target", "golden", "rows").reports[0])]
    answer = cli("compare", "target", "golden", "--xlsx", "--sheet-rows", 7, "--json", status=1).answer
    sheets = openpyxl.load_workbook(answer["reports"][0]).worksheets
    assert len(sheets) == math.ceil(len(names) / 7) > 2
    assert all(sheet["A1"].value == "NPU Name" and sheet.auto_filter.ref == sheet.dimensions for sheet in sheets)
    assert [cell.value for sheet in sheets for cell in sheet["A"][1:]] == names


def test_text_from_a_dump_stays_text():
    texts = ["=1+1", "1e5", '模型, "a"\n', "<r><t>a</t> & b</r>"]
    rows = rows_of([torch.ones(1), *texts], [torch.ones(1), *texts])
    assert [row["NPU max"] for row in rows[1:]] == ["'=1+1", *texts[1:]]
    sheet = openpyxl.load_workbook(tensortap.compare("target", "golden", "rows", xlsx=True).reports[0]).active
    column = [cell.value for cell in sheet[1]].index("NPU max")
    found = [line[column] for line in sheet.iter_rows(min_row=3, max_row=6)]
    assert [(cell.data_type, cell.value) for cell in found] == [("s", text) for text in texts]


def test_no_rows_writes_nothing(faulty, cli):
    assert cli("compare", "target", "golden", "--no-rows", "--json", status=1).answer["reports"] == []
    assert not Path("output").exists()


@pytest.mark.parametrize(
    ("flags", "said"),
    [
        (["-fm"], "--fuzzy_match is always on"),
        (["-da"], "--diff_analyze is always on"),
        (["-tensor_log"], "step0/rank0 Module.1.Softsign.forward.0.output.0: introduced"),
        (["-m", "auto"], ""),
    ],
)
def test_flags_of_msprobe_that_are_accepted(faulty, cli, flags, said):
    done = cli("-f", "pytorch", "compare", "-tp", "target", "-gp", "golden", *flags, "--json", status=1)
    assert done.answer["culprit"]["module"] == "1"
    assert said in done.stderr


@pytest.mark.parametrize(
    "flags",
    ["-m torchair", "-am", "-am a.yaml", "--config a.yaml", "-f mindspore"],
)
def test_flags_of_msprobe_that_are_refused_by_name(cli, flags):
    said = cli("compare", "target", "golden", *flags.split(), status=2).stderr
    assert flags.split()[0] in said
    assert "is not supported" in said or "possible values: pytorch" in said


def test_compare_distributed_writes_a_workbook_for_each_rank(faulty, capsys):
    for side in ("target", "golden"):
        shutil.copytree("golden/step0/rank0", f"{side}/step0/rank1")
    answer = compare_distributed("target/step0", "golden/step0", "result", fuzzy_match=True)
    assert (answer.culprit.module, answer.culprit.rank) == ("1", 0)
    assert "diverged" in capsys.readouterr().err
    books = sorted(Path("result").glob("compare_result*"))
    assert [book.name.rpartition("_")[0] for book in books] == ["compare_result_rank0", "compare_result_rank1"]
    assert all(openpyxl.load_workbook(book).active["A1"].value == "NPU Name" for book in books)
    assert compare_distributed("target/step0", "golden/step0", "result", xlsx=False).reports[0].endswith(".csv")


def test_compare_distributed_refuses_what_it_cannot_do():
    with pytest.raises(TypeError, match="suffix"):
        compare_distributed("target", "golden", "result", suffix="_a")
    with pytest.raises(tensortap.Error, match="--config"):
        compare_distributed("target", "golden", "result", config="a.yaml")


def test_a_star_import_gives_compare_distributed():
    names = {}
    exec("from tensortap.pytorch import *", names)
    assert names["compare_distributed"] is compare_distributed
