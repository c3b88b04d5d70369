"""Captures a small model twice, in fp32 and in bf16 with one wrong activation, and prints the culprit."""

from __future__ import annotations

import subprocess
import sys
import tempfile
from pathlib import Path

import tensortap
import torch
import torch.nn.functional as F
from torch import Tensor, nn

VOCABULARY, WIDTH = 256, 128


class Mlp(nn.Module):
    def __init__(self, ported_wrongly: bool) -> None:
        super().__init__()
        self.ported_wrongly = ported_wrongly
        self.up, self.down = nn.Linear(WIDTH, 4 * WIDTH), nn.Linear(4 * WIDTH, WIDTH)

    def forward(self, x: Tensor) -> Tensor:
        hidden = self.up(x)
        if self.ported_wrongly:  # noqa: SIM108
            hidden = F.gelu(hidden)  # the fault: this model was trained with SiLU
        else:
            hidden = F.silu(hidden)
        result: Tensor = self.down(hidden)
        return result


class Model(nn.Module):
    def __init__(self, faulty_layer: int | None) -> None:
        super().__init__()
        self.embed, self.head = nn.Embedding(VOCABULARY, WIDTH), nn.Linear(WIDTH, VOCABULARY)
        self.norms = nn.ModuleList(nn.LayerNorm(WIDTH) for _ in range(4))
        self.layers = nn.ModuleList(Mlp(index == faulty_layer) for index in range(4))

    def forward(self, tokens: Tensor) -> Tensor:
        x = self.embed(tokens[:-1])
        for norm, layer in zip(self.norms, self.layers):
            x = x + layer(norm(x))
        return F.cross_entropy(self.head(x).float(), tokens[1:])


def run(dump: Path, dtype: torch.dtype, faulty_layer: int | None = None) -> None:
    torch.manual_seed(0)
    model, tokens = Model(faulty_layer).to(dtype), torch.randint(VOCABULARY, (65,))
    with tensortap.capture(model, dump, level="mix"):
        model(tokens).backward()


def main() -> None:
    folder = Path(tempfile.mkdtemp(prefix="tensortap-demo-"))
    run(folder / "golden", torch.float32)
    run(folder / "target", torch.bfloat16, faulty_layer=2)
    print("$ tensortap compare target golden", flush=True)
    status = subprocess.run(["tensortap", "compare", "target", "golden", "-o", folder], cwd=folder, check=False)
    sys.exit(0 if status.returncode == 1 else "the planted fault was not found")


if __name__ == "__main__":
    main()
