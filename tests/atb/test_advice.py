"""The advisor on the stand-in's Llama."""

from pathlib import Path

import pytest


@pytest.fixture
def advise(cli, stand_in):
    def run(arguments, types, status):
        command = f"{stand_in()} --layers 4 {arguments}"
        cli("llm", "dump", "--exec", command, "--type", "model", *types, "-er", "0,2", "-o", "dump", status=0)
        return cli("advisor", "-i", next(Path("dump").iterdir()), "--json", status=status).answer

    return run


@pytest.mark.parametrize("arguments", ["", "--w8a8"])
def test_a_healthy_model_has_no_finding(advise, arguments):
    answer = advise(arguments, ["tensor"], status=0)
    assert answer["findings"] == [] and answer["tensors"] > 1000


@pytest.mark.parametrize("types", [["tensor"], ["tensor", "stats"]])
def test_an_overflow_is_named_in_its_operation(advise, types):
    first = advise("--w8a8 --wrong-scale 2 --wrong-linear o --factor 1e9", types, status=1)["findings"][0]
    assert first["step"] == 0 and "_Prefill_layer/0_Attention/3_LinearQuant/1_LinearOperation" in first["module"]
