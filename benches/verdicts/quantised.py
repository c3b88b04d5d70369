"""How often `llm compare` is right about W8A8, on a pretrained model whose activations have real outliers.

python benches/verdicts/quantised.py [--faults N] [--seed S]

PyTorch does the int8 arithmetic, and each operation's tensors are written as msit's probe writes them.
"""

from __future__ import annotations

import argparse
import json
import random
import subprocess
import tempfile
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import AutoModelForCausalLM, AutoTokenizer

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
CALIBRATION = (
    "def mean(xs):\n    return sum(xs) / len(xs)\n\nThe committee met on Tuesday, and agreed to 3 of the 14 items."
)
PROMPTS = [
    "The river rose in the night, and by morning the lower fields were under water.",
    "Question: what is 17 times 23? Answer: first multiply 17 by 20, then add",
    "SELECT name, COUNT(*) FROM orders GROUP BY name HAVING COUNT(*) > 2;",
]
LINEARS = ["qkv", "o", "gate_up", "down"]
FACTORS = [0.5, 0.8, 0.9, 1.05, 1.1, 1.25, 2.0]
KINDS = ["tensors", "statistics", "layers"]
ACL_DTYPES = {torch.float16: 1, torch.int8: 2, torch.int64: 9}


@dataclass(frozen=True)
class Variant:
    # float; dynamic, with a scale for each token; or static, with one for each tensor and `down` left in float.
    scheme: str
    layer: int = -1
    linear: str = ""
    factor: float = 1.0


class Decoder:
    """The model's forward, as the graph of operations that MindIE builds."""

    def __init__(self, model: Any) -> None:
        self.model = model
        self.ranges: dict[tuple[int, str], float] = {}
        self.weights: dict[tuple[int, str, bool], Tensor] = {}
        self.tensors: dict[str, Tensor] = {}
        self.path: list[str] = []
        self.counts = [0]

    @contextmanager
    def operation(self, name: str, *inputs: Tensor) -> Iterator[list[Tensor]]:
        self.path.append(f"{self.counts[-1]}_{name}")
        self.counts[-1:] = [self.counts[-1] + 1, 0]
        outputs: list[Tensor] = []
        yield outputs
        for stem, tensors in [("before/intensor", inputs), ("after/outtensor", outputs)]:
            self.tensors.update({f"{'/'.join(self.path)}/{stem}{at}.bin": own for at, own in enumerate(tensors)})
        del self.path[-1], self.counts[-1]

    def leaf(self, name: str, result: Tensor, *inputs: Tensor) -> Tensor:
        with self.operation(name, *inputs) as outputs:
            outputs.append(result)
        return result

    def linear(self, x: Tensor, parts: list[Any], place: tuple[int, str], variant: Variant) -> Tensor:
        is_quantised = variant.scheme == "dynamic" or (variant.scheme == "static" and place[1] != "down")
        if (*place, is_quantised) not in self.weights:
            plain = torch.cat([part.weight for part in parts])
            step = plain.abs().amax(1, keepdim=True) / 127
            self.weights[(*place, is_quantised)] = (plain / step).round() * step if is_quantised else plain
        weight = self.weights[(*place, is_quantised)]
        self.ranges.setdefault(place, x.abs().max().item())
        with self.operation("LinearQuant" if is_quantised else "LinearNoQuant", x) as outputs:
            given, seen = x, x
            if is_quantised:
                reach = x.abs().amax(1, keepdim=True) if variant.scheme == "dynamic" else self.ranges[place]
                levels = (x / reach * 127).round().clamp(-128, 127)
                given, seen = self.leaf("ElewiseOperation", levels.to(torch.int8), x), levels * reach / 127
            factor = variant.factor if place == (variant.layer, variant.linear) else 1
            outputs.append(self.leaf("LinearOperation", F.linear(seen, weight) * factor, given))
        return outputs[0]

    def layer(self, x: Tensor, index: int, variant: Variant) -> Tensor:
        layer, config = self.model.model.layers[index], self.model.config
        attention, mlp = layer.self_attn, layer.mlp
        cos, sin = self.model.model.rotary_emb(x[None], torch.arange(len(x))[None])
        normed = self.leaf("RmsNormOperation", layer.input_layernorm(x), x)
        packed = self.linear(normed, [attention.q_proj, attention.k_proj, attention.v_proj], (index, "qkv"), variant)
        heads = packed.view(len(x), -1, attention.head_dim).transpose(0, 1)
        q, k, v = heads.split([config.num_attention_heads, *[config.num_key_value_heads] * 2])
        q, k = (own * cos + torch.cat([-own.chunk(2, -1)[1], own.chunk(2, -1)[0]], -1) * sin for own in (q, k))
        mixed = F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True).transpose(0, 1).flatten(1)
        mixed = self.leaf("SelfAttentionOperation", mixed, q, k, v)
        attended = self.linear(mixed, [attention.o_proj], (index, "o"), variant)
        x = self.leaf("ElewiseOperation", x + attended, x, attended)
        normed = self.leaf("RmsNormOperation", layer.post_attention_layernorm(x), x)
        packed = self.linear(normed, [mlp.gate_proj, mlp.up_proj], (index, "gate_up"), variant)
        gate, up = packed.chunk(2, -1)
        gated = self.leaf("ActivationOperation", F.silu(gate) * up, packed)
        fed = self.linear(gated, [mlp.down_proj], (index, "down"), variant)
        return self.leaf("ElewiseOperation", x + fed, x, fed)

    def run(self, tokens: Tensor, variant: Variant) -> dict[str, Tensor]:
        self.tensors, self.counts = {}, [0]
        x = self.leaf("WordEmbedding", self.model.model.embed_tokens(tokens), tokens)
        for index in range(len(self.model.model.layers)):
            # A real layer is given its weights, whose type shows that it is quantised.
            rows = self.model.model.layers[index].self_attn.o_proj.weight[:8]
            levels = (rows / rows.abs().amax(1, keepdim=True) * 127).round().to(torch.int8)
            with self.operation("Prefill_layer", x, rows if variant.scheme == "float" else levels) as outputs:
                outputs.append(x := self.layer(x, index, variant))
        return self.tensors


def write(tensors: dict[str, Tensor], folder: Path, kind: str) -> Path:
    as_statistics = kind == "statistics"
    for name, tensor in tensors.items():
        if kind == "layers" and name.count("/") > 2:
            continue
        tensor = tensor.half() if tensor.is_floating_point() else tensor
        data, wide = b"" if as_statistics else tensor.contiguous().numpy().tobytes(), tensor.double()
        keys = {"$Version": "1.0", "$Object.Length": len(data), "format": 2, "dtype": ACL_DTYPES[tensor.dtype]}
        keys["dims"] = ",".join(map(str, tensor.shape))
        if as_statistics:
            numbers = {"max": wide.max(), "min": wide.min(), "mean": wide.mean(), "l2norm": wide.norm()}
            keys.update({key: f"{number:.6f}" for key, number in numbers.items()})
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes("".join(f"{key}={keys[key]}\n" for key in keys).encode() + b"$End=1\n" + data)
    return folder


def answer(target: dict[str, Tensor], golden: Path, kind: str) -> Any:
    with tempfile.TemporaryDirectory() as scratch:
        paths: list[Any] = ["-mp", write(target, Path(scratch, "target"), kind), "-gp", golden, "-o", scratch]
        done = subprocess.run(["tensortap", "llm", "compare", *paths, "--json"], capture_output=True, check=False)
        return json.loads(done.stdout)


def main(goldens: Path) -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("--faults", type=int, default=28)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    torch.set_grad_enabled(False)
    tokenizer, chance = AutoTokenizer.from_pretrained(MODEL), random.Random(options.seed)
    decoder = Decoder(AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32))
    calibration, *prompts = (
        torch.tensor(tokenizer.encode(text)) for text in [CALIBRATION + " ".join(PROMPTS), *PROMPTS]
    )
    decoder.run(calibration, Variant("float"))
    for at, prompt in enumerate(prompts):
        golden = decoder.run(prompt, Variant("float"))
        for kind in KINDS:
            write(golden, goldens / f"{kind}{at}", kind)

    cases = [(at, Variant(scheme)) for at in range(len(prompts)) for scheme in ["dynamic", "static"]]
    for number in range(options.faults):
        scheme = chance.choice(["dynamic", "static"])
        linear = chance.choice(LINEARS if scheme == "dynamic" else LINEARS[:-1])
        layer = chance.randrange(len(decoder.model.model.layers))
        cases.append((number % len(prompts), Variant(scheme, layer, linear, FACTORS[number % len(FACTORS)])))
    counts: Counter[tuple[str, float, str]] = Counter()
    for at, variant in cases:
        target = decoder.run(prompts[at], variant)
        for kind in KINDS:
            found = answer(target, goldens / f"{kind}{at}", kind)
            culprit, first, own = (
                found["culprit"],
                [*found["ranking"], {"module": None}][0],
                f"{variant.layer + 1}_Prefill_layer",
            )
            outcome = "passed" if not culprit else "named" if culprit["module"].startswith(own) else "MISPLACED"
            counts.update((kind, variant.factor, word) for word in [outcome, "first"][: 1 + (first["module"] == own)])
            print(variant, kind, outcome, first, culprit["reason"] if outcome == "MISPLACED" else "", flush=True)
    for (kind, factor, word), count in sorted(counts.items()):
        print(f"{kind:<11}factor {factor:<5}{word:<10}{count}")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(Path(folder))
