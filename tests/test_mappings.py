"""Mapping files, on one network under two sets of names."""

import csv
from collections import OrderedDict
from pathlib import Path

import pytest
import tensortap
import torch
from models import features, record, train
from torch import nn

CELLS = {"encoder.Stage": "decoder.Stage", "encoder.fc.Linear": "decoder.dense.Linear", "out.Linear": "head.Linear"}
LAYERS = {"TopLayer": {"encoder": "decoder", "out": "head"}, "Stage": {"fc": "dense"}}
ROWS = {
    f"Module.{target}.forward.0.output.0": f"Module.{golden}.forward.0.output.0" for target, golden in CELLS.items()
}
EACH_KIND = pytest.mark.parametrize(
    "mapping",
    [
        {"cell_mapping": CELLS},
        {"cell_mapping": {"encoder.fc": "decoder.dense", "encoder": "decoder", "out.": "head."}},
        {"layer_mapping": LAYERS},
        {"data_mapping": ROWS},
    ],
    ids=["cell", "cell by parts", "layer", "data"],
)


class Stage(nn.Sequential):
    pass


class Scale(nn.Module):
    def __init__(self, name):
        super().__init__()
        self.name = name
        self.register_parameter(name, nn.Parameter(torch.linspace(1, 2, 8)))

    def forward(self, x):
        return x * getattr(self, self.name)


class Wrapper(nn.Module):
    def __init__(self, module):
        super().__init__()
        self.module = module

    def forward(self, x):
        return self.module(x)


def chain(kind=nn.Sequential, **children):
    return kind(OrderedDict(children))


def network(stage="encoder", linear="fc", last="out"):
    torch.manual_seed(0)
    return chain(**{stage: chain(Stage, **{linear: nn.Linear(8, 16), "act": nn.Tanh()}), last: nn.Linear(16, 4)})


def trained(target, golden=None, **config):
    """Forward, backward and an update, at the level of operators."""
    for model, path in [(target, "target"), (golden or network("decoder", "dense", "head"), "golden")]:
        train(model, path, steps=1, batch=features, level="mix", **config)


def assert_all_paired(**mapping):
    answer = tensortap.compare("target", "golden", **mapping)
    assert (answer.verdict, answer.notes) == ("identical", [])


@EACH_KIND
def test_modules_weights_gradients_and_updates_pair(mapping):
    trained(network())
    assert tensortap.compare("target", "golden").coverage["target_only"] > 0
    assert_all_paired(**mapping)


@EACH_KIND
@pytest.mark.parametrize("fault", ["weight", "gradient"])
def test_the_verdict_covers_what_is_mapped(mapping, fault):
    model = network()
    if fault == "weight":
        model.encoder.fc.weight.data *= 1.1
    else:
        model.encoder.fc.weight.register_hook(lambda gradient: gradient * 2)
    trained(model)
    culprit = tensortap.compare("target", "golden", **mapping).culprit
    assert (culprit.module, culprit.phase) == ("encoder.fc", "forward" if fault == "weight" else "backward")


@pytest.mark.parametrize("mapping", [{"cell_mapping": CELLS}, {"layer_mapping": LAYERS}])
def test_a_mapping_need_not_spell_out_wrappers(mapping):
    trained(Wrapper(network()), Wrapper(network("decoder", "dense", "head")))
    assert_all_paired(**mapping)


def test_a_dotted_name_spans_levels():
    torch.manual_seed(0)
    layer = nn.Linear(8, 4)
    record(chain(language_model=chain(encoder=layer)), "target", features())
    layer.zero_grad()
    record(chain(decoder=layer), "golden", features())
    answer = tensortap.compare("target", "golden", layer_mapping={"TopLayer": {"language_model.encoder": "decoder"}})
    assert (answer.verdict, answer.coverage["golden_only"]) == ("within_noise", 0)


def test_a_module_pairs_under_another_parent():
    record(
        chain(a=chain(first=nn.Tanh(), moved=nn.Softsign()), b=chain(last=nn.Tanh())),
        "target",
        features(),
        backward=False,
    )
    record(
        chain(a=chain(first=nn.Tanh()), b=chain(moved=nn.Tanh(), last=nn.Tanh())), "golden", features(), backward=False
    )
    answer = tensortap.compare("target", "golden", cell_mapping={"a.moved.Softsign": "b.moved.Tanh"})
    assert (answer.culprit.module, answer.coverage["target_only"]) == ("a.moved", 0)


@pytest.mark.parametrize(
    "mapping",
    [
        {"layer_mapping": {"Scale": {"gamma": "weight"}}},
        {"data_mapping": {"Module.n.Scale.forward.0.parameters.gamma": "Module.n.Scale.forward.0.parameters.weight"}},
    ],
)
def test_a_renamed_parameter_brings_its_gradient_and_update(mapping):
    trained(chain(n=Scale("gamma")), chain(n=Scale("weight")))
    assert_all_paired(**mapping)


def test_a_data_mapping_overrules_the_pairing_by_structure():
    class Subtract(nn.Module):
        def forward(self, a, b):
            return (a - b).abs()

    record(Subtract(), "target", features(0), features(1), backward=False)
    record(Subtract(), "golden", features(1), features(0), backward=False)
    first, second = (f"Module.Subtract.forward.0.input.{slot}" for slot in "01")
    assert tensortap.compare("target", "golden").verdict == "diverged"
    answer = tensortap.compare("target", "golden", "rows", data_mapping={first: second, second: first})
    assert answer.verdict == "identical"
    rows = list(csv.reader(Path(answer.reports[0]).read_text().splitlines()))
    assert [row[:2] for row in rows[1:3]] == [[first, second], [second, first]]


def test_an_entry_that_matches_nothing_gets_a_note():
    trained(network())
    mappings = {
        "cell_mapping": {**CELLS, "absent.Linear": "head.Linear"},
        "layer_mapping": {"Stage": {"act": "misspelt"}},
        "data_mapping": {"Aten.mm.9.forward.input.0": "Aten.mm.0.forward.input.0"},
    }
    notes = tensortap.compare("target", "golden", **mappings).notes
    assert [note for note in notes if "matches nothing" in note] == [
        "`Aten.mm.9.forward.input.0: Aten.mm.0.forward.input.0` in the data mapping matches nothing",
        "`absent.Linear: head.Linear` in the cell mapping matches nothing",
        "`act: misspelt` in the layer mapping of Stage matches nothing",
    ]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_file_as_windows_saves_it(cli, encoding):
    trained(network("编码器", "0", "no"))
    text = "# 层的映射\nTopLayer:\n  编码器: decoder  # 注释\n\n  no: 'head'\nStage:\n  0: dense\n"
    Path("映射.yaml").write_bytes(text.replace("\n", "\r\n").encode(encoding))
    assert cli("compare", "target", "golden", "-lm", "映射.yaml", "--json", status=0).answer["verdict"] == "identical"


@pytest.mark.parametrize(
    ("flag", "content", "said"),
    [
        ("-dm", None, "No such file"),
        ("-cm", None, "No such file"),
        ("-lm", None, "No such file"),
        ("-cm", b"# nothing\n", "no entries"),
        ("-cm", b"a: b\na: c\n", "line 2"),
        ("-cm", b"a: b\nc:\n", "line 2"),
        ("-cm", b"Stage:\n  fc: dense\n", "`path.Class: path.Class`"),
        ("-lm", b"fc: dense\n", "`Class:`"),
        ("-dm", "层: 层\n".encode("gbk"), "UTF-8"),
    ],
)
def test_a_file_that_cannot_be_used_is_an_error(cli, flag, content, said):
    if content is not None:
        Path("names.yaml").write_bytes(content)
    error = cli("compare", "target", "golden", flag, "names.yaml", status=2).stderr
    assert "names.yaml" in error
    assert said in error
