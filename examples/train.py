"""Trains a small model for three steps. It knows nothing of tensortap: the README runs it under `tensortap dump`."""

from __future__ import annotations

import argparse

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


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--bf16", action="store_true", help="train in bfloat16")
    parser.add_argument("--fault", action="store_true", help="give layer 2 the wrong activation")
    options = parser.parse_args()
    model = Model(faulty_layer=2 if options.fault else None).to(torch.bfloat16 if options.bf16 else torch.float32)
    optimizer = torch.optim.AdamW(model.parameters())
    for step in range(3):
        loss = model(torch.randint(VOCABULARY, (65,)))
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        print(f"step {step}: loss {loss.item():.2f}")


if __name__ == "__main__":
    main()
