"""ATB runs that differ in more than their arithmetic, as .bin files."""

import os
from collections import OrderedDict

import numpy as np
import pytest
import tensortap
from bins import compare, normal, operation

X, UP, DOWN = (normal(*shape, seed=seed, dtype="float32") for seed, shape in enumerate([(6, 16), (32, 16), (16, 32)]))


def mlp(root, ranks, wrong_rank=None):
    hidden = [X @ part.T for part in np.split(UP, ranks)]
    terms = [own @ part.T for own, part in zip(hidden, np.split(DOWN, ranks, 1))]
    terms = [2 * term if rank == wrong_rank else term for rank, term in enumerate(terms)]
    for rank in range(ranks):
        layer = f"{root}/msit_dump_20250101_000000/tensors/{rank}_7{rank}/1/3_Decoder_layer"
        operation(layer, [X], [sum(terms)])
        operation(f"{layer}/0_LinearOperation", [X], [hidden[rank]])
        operation(f"{layer}/1_LinearOperation", [hidden[rank]], [terms[rank]])
        if ranks > 1:
            operation(f"{layer}/2_AllReduceOperation", [terms[rank]], [sum(terms)])
    return root


@pytest.mark.parametrize("ranks", [1, 4])
@pytest.mark.parametrize("part", ["", "/msit_dump_20250101_000000/tensors/0_70"])
def test_shards_of_another_degree_neither_pass_nor_are_blamed(cli, ranks, part):
    answer = compare(cli, mlp("target", 2) + part, mlp("golden", ranks) + part, status=3)
    assert "shapes differ" in str(answer["missing"]) and "partial sums were not compared" in str(answer["notes"])


def test_a_fault_in_shards_of_another_degree_shows_in_their_sum(cli):
    culprit = compare(cli, mlp("target", 2, wrong_rank=1), mlp("golden", 1), status=1)["culprit"]
    assert culprit["module"] == "3_Decoder_layer"


def test_a_rank_that_only_got_the_sum_is_not_blamed(cli):
    culprit = compare(cli, mlp("target", 2, wrong_rank=1), mlp("golden", 2), status=1)["culprit"]
    assert (culprit["rank"], culprit["module"]) == (1, "3_Decoder_layer/1_LinearOperation")


def test_another_prompt_is_named_though_the_next_token_agrees(cli):
    for seed, root in enumerate(["target", "golden"]):
        for token, (ids, model) in enumerate([([1, 2, 3 + seed], "Prefill"), ([7], "Decoder")]):
            folder, hidden = f"{root}/msit_dump_20250101_000000/tensors/0_7/{token}", UP[ids]
            operation(f"{folder}/0_WordEmbedding", [np.array(ids)], [hidden])
            operation(f"{folder}/1_{model}_layer", [hidden], [hidden + X[seed]])
    assert compare(cli, "target", "golden", status=1)["culprit"]["cause"] == "input"


def test_python_gives_the_answer_too():
    answer = tensortap.compare(mlp("target", 1), mlp("golden", 1))
    assert answer.verdict == "identical" and answer.layer_types and answer.unpaired == {"target": [], "golden": []}


def test_a_long_generation_in_one_pytorch_step_takes_linear_time(cli):
    import torch

    def seconds(count):
        model = torch.nn.Sequential(OrderedDict(embed=torch.nn.Embedding(count, 16)))
        with torch.no_grad(), tensortap.capture(model, f"torch{count}"):
            for token in range(count):
                hidden = model(torch.tensor([token])).numpy()
                operation(f"atb{count}/0_7/{token}/0_WordEmbedding", [np.array([token])], [hidden])
        before = os.times().children_user
        cli("compare", f"atb{count}", f"torch{count}", "--no-rows", status=0)
        return os.times().children_user - before

    assert seconds(800) < 20 * max(seconds(100), 0.1)
