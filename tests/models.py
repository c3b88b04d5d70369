"""Small models for the tests."""

import json
from pathlib import Path

import tensortap
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

VOCABULARY, WIDTH = 97, 64


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.q, self.k, self.v, self.o = (nn.Linear(WIDTH, WIDTH) for _ in range(4))

    def forward(self, x):
        q, k, v = (part(x).unflatten(-1, (4, -1)).transpose(1, 2) for part in (self.q, self.k, self.v))
        return self.o(F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2))


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.attention = nn.LayerNorm(WIDTH), Attention()
        self.up, self.act, self.down = nn.Linear(WIDTH, 2 * WIDTH), nn.GELU(), nn.Linear(2 * WIDTH, WIDTH)

    def forward(self, x):
        x = x + self.attention(self.norm(x))
        return x + self.down(self.act(self.up(x)))


class Decoder(nn.Module):
    """Its head is tied to its embedding. `reentrant` is None for no checkpointing."""

    def __init__(self, reentrant=None):
        super().__init__()
        self.reentrant = reentrant
        self.embed, self.head = nn.Embedding(VOCABULARY, WIDTH), nn.Linear(WIDTH, VOCABULARY, bias=False)
        self.blocks = nn.ModuleList(Block() for _ in range(3))
        self.embed.weight = self.head.weight

    def forward(self, tokens):
        x = self.embed(tokens[:, :-1])
        for block in self.blocks:
            x = block(x) if self.reentrant is None else checkpoint(block, x, use_reentrant=self.reentrant)
        return F.cross_entropy(self.head(x).float().flatten(0, 1), tokens[:, 1:].flatten())


class Calls(nn.Module):
    """A module made of named children and a function of itself."""

    def __init__(self, function, **children):
        super().__init__()
        self.function = function
        for name, child in children.items():
            self.add_module(name, child)

    def forward(self, *args, **kwargs):
        return self.function(self, *args, **kwargs)


def decoder(dtype=torch.float32, seed=0, **options):
    torch.manual_seed(seed)
    return Decoder(**options).to(dtype)


def tokens(seed=0):
    return torch.randint(VOCABULARY, (2, 25), generator=torch.Generator().manual_seed(seed))


def mlp():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 4))


def features(seed=0):
    return torch.randn(6, 8, generator=torch.Generator().manual_seed(seed))


def record(model, path, *inputs, backward=True, **config):
    """One forward and backward pass into `path`, which is then loaded."""
    with tensortap.capture(model, path, **config):
        result = model(*inputs)
        if backward:
            result.sum().backward()
    return tensortap.load(path)


def train(model, path, steps=3, optimizer=None, batch=tokens, **config):
    optimizer = optimizer or torch.optim.AdamW(model.parameters(), lr=1e-3)
    batches = [batch(step) for step in range(steps)]
    with tensortap.capture(model, path, **config) as run:
        for inputs in batches:
            model(inputs).sum().backward()
            optimizer.step()
            optimizer.zero_grad()
            run.step()
    return tensortap.load(path)


def config_file(path="config.json", **keys):
    Path(path).write_text(json.dumps({"dump_path": "dump", "level": "L0", **keys}))
    return path


def data_of_page(path):
    return json.loads(Path(path).read_text().split('id="data">')[1].split("</script>")[0])


def names(dump):
    return [record.name for record in dump]
