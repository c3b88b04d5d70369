import json
from pathlib import Path

import pytest
import tensortap
from dumps import launch, listing, operations, preloaded, tensors, with_msprobes_config, write_config


def rewrite(**keys):
    """An action of the stand-in's. Each file has another length, so the clock's resolution does not matter."""
    name = f"next{len(list(Path().glob('next*')))}.json"
    Path(name).write_text(json.dumps(keys).ljust(200 + int(name[4:-5])))
    return f"'run:cp {name} atb.json'"


@pytest.mark.parametrize("version", [80, 83])
def test_msprobes_file_is_switched_between_passes(stand_in, version):
    on = {"dump_enable": True, "exec_range": "all"}
    edits = [
        rewrite(**on, task="statistics"),
        rewrite(**on, ids="2_1", save_child=True, filter_level=2),
        rewrite(dump_enable="perhaps"),
        rewrite(dump_enable=False),
    ]
    run = with_msprobes_config(stand_in(), f"--cann {version} decode {' decode '.join(edits)} decode")
    assert run.tokens == [1, 2, 3] and all(run.token(token).complete for token in run.tokens)
    tops = run.operations(1)
    assert [path.split("_")[0] for path in tops] == list("012345") and not tops["5_LmHead"]["output.0"].stored
    for token in [2, 3]:
        ((path, record),) = run.operations(token).items()
        assert path == "2_Decoder_layer/1_ElewiseOperation" and record["output.0"].stored
    assert '"dump_enable": "perhaps" is not true or false. The previous config stays' in run.done.stderr
    assert len(list(run.root.glob("info/model/*/LlamaDecoderModel.json"))) == 1
    if version == 83:
        assert run.copies == 2 * (sum(len(tensors(record)) for record in tops.values()) + 2 * 3)


def test_msits_file_replaces_the_flags_however_it_was_saved(cli, stand_in):
    keys = {"dump_enable": "True", "er": "1\uff0c1", "ids": " 0, 5 ", "child": "False", "device": "", "备注": "无"}
    Path("my config.json").write_text(json.dumps(keys, indent=1, ensure_ascii=False), "utf-8-sig", newline="\r\n")
    run = launch(cli, stand_in(), "decode decode", "-config", "my config.json", "-ids", "2", "-stp", "1")
    assert run.tokens == [1] and 'unknown key "备注"' in run.done.stderr
    found = {path: list(tensors(record)) for path, record in run.operations(1).items()}
    assert found == {"0_WordEmbedding": ["output.0"], "5_LmHead": ["output.0"]}


def test_tensortaps_config_counts_tokens_as_steps(stand_in):
    chosen = {"list": ["2_Decoder_layer/2_Mlp"], "data_mode": ["output"]}
    config = write_config(dump_path="dump", level="L0", task="tensor", step=[1, 2], tensor=chosen)
    done = preloaded(stand_in(), "--device 2 decode decode decode decode", TENSORTAP_CONFIG=config)
    dump = tensortap.load("dump")
    assert (dump.steps, dump.ranks, dump.complete) == ([1, 2], [2], True)
    found = operations(tensortap.load("dump/step2/rank2"))
    assert len(found) == 10 and all(path.startswith("2_Decoder_layer/2_Mlp") for path in found)
    assert all(value.role == "output" and value.stored for each in found.values() for value in tensors(each).values())
    # In each of two tokens, ATB copies their 43 inputs and their outputs once, after they ran.
    assert done.stderr == f"copies: {2 * (43 + sum(len(tensors(each)) for each in found.values()))}\n"
    assert len(list(Path("dump/model").glob("*/*.json"))) == 1


@pytest.mark.parametrize(
    ("variables", "message"),
    [
        ({}, ""),
        ({"TENSORTAP_CONFIG": "absent.json"}, "absent.json"),
        ({"ATB_DUMP_CONFIG": "atb.json", "ATB_OUTPUT_DIR": "atb.json"}, "cannot write"),
    ],
)
def test_without_a_usable_config_the_program_runs_as_ever(stand_in, variables, message):
    write_config(dump_enable=True)
    done = preloaded(stand_in(), "", **variables)
    assert done.stdout == preloaded(stand_in(), "", library="").stdout and listing() == ["atb.json"]
    assert message in done.stderr if message else done.stderr == "copies: 0\n"


def test_closed_gates_allocate_nothing(cli, stand_in):
    gates = f"{stand_in('gates')} 1000"
    write_config(dump_enable=True, ids="2", op_name="rope", save_child=True)
    for flags, closed in [(["-ids", "2", "-opname", "rope"], 5), (["-config", "atb.json"], 4)]:
        lines = cli("llm", "dump", "--exec", gates, *flags, status=3).stdout.splitlines()[:-1]
        assert [line.split()[2] for line in lines] == ["0"] * closed
