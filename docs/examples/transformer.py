"""Train one small transformer five times: in plain PyTorch, and then under four layouts.

    globaltensor run -n 4 transformer.py

The model predicts the next character of a text. It knows nothing of ranks.
"""

import argparse
import csv
from pathlib import Path

import torch
from torch import nn
from torch.nn import functional

import globaltensor as flow
from globaltensor.sbp import broadcast, split

TEXT = "a layout changes what a program costs, and never what it computes. "
LETTERS = sorted(set(TEXT))
TOKENS = torch.tensor([LETTERS.index(letter) for letter in TEXT])
BATCH, LENGTH, WIDTH, HEADS = 16, 8, 32, 4


class Embedding(nn.Module):
    def __init__(self):
        super().__init__()
        self.letters = nn.Embedding(len(LETTERS), WIDTH)
        self.positions = nn.Parameter(torch.zeros(LENGTH, WIDTH))

    def forward(self, tokens):
        return self.letters(tokens) + self.positions


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm1, self.norm2 = nn.LayerNorm(WIDTH), nn.LayerNorm(WIDTH)
        # The rows of qkv are ordered by head, so a split of them gives each rank whole heads.
        self.qkv, self.out = nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH)
        self.up, self.down = nn.Linear(WIDTH, 4 * WIDTH), nn.Linear(4 * WIDTH, WIDTH)

    def forward(self, x):
        heads = self.qkv(self.norm1(x)).unflatten(2, (HEADS, -1)).transpose(1, 2)
        mixed = functional.scaled_dot_product_attention(*heads.chunk(3, dim=3), is_causal=True)
        x = x + self.out(mixed.transpose(1, 2).flatten(2))
        return x + self.down(functional.gelu(self.up(self.norm2(x))))


MEGATRON = {
    "*.qkv.*": split(0),
    "*.out.weight": split(1),
    "*.up.*": split(0),
    "*.down.weight": split(1),
}


# Each of these lays out the model in place, and returns a function that lays out a batch.
def plain(model):
    return lambda batch: batch


def data_parallel(model):
    everyone = flow.placement.all("cpu")
    flow.to_global(model, everyone, broadcast)
    return lambda batch: flow.tensor(batch, placement=everyone, sbp=split(0))


def tensor_parallel(model):
    everyone = flow.placement.all("cpu")
    flow.to_global(model, everyone, broadcast)
    flow.to_global(model, sbp=MEGATRON)
    return lambda batch: flow.tensor(batch, placement=everyone, sbp=broadcast)


def pipeline(model):
    size = flow.env.get_world_size()
    stages = [flow.placement("cpu", [index * size // len(model)]) for index in range(len(model))]
    for layer, stage in zip(model, stages, strict=True):
        flow.to_global(layer, stage, broadcast)
        layer.register_forward_pre_hook(lambda _, inputs, to=stage: inputs[0].to_global(to))
    return lambda batch: flow.tensor(batch, placement=stages[0], sbp=broadcast)


def two_dimensional(model):
    size = flow.env.get_world_size()
    ranks = torch.arange(size).view(-1, 1 if size % 2 else 2)
    grid = flow.placement("cpu", ranks.tolist())
    flow.to_global(model, grid, [broadcast, broadcast])
    flow.to_global(model, sbp={name: [broadcast, sbp] for name, sbp in MEGATRON.items()})
    return lambda batch: flow.tensor(batch, placement=grid, sbp=[split(0), broadcast])


LAYOUTS = {
    "plain": plain,
    "data": data_parallel,
    "tensor": tensor_parallel,
    "pipeline": pipeline,
    "2-D": two_dimensional,
}


def train(layout, steps):
    """Return the loss at each step, and the recorded graph of one forward and backward pass."""
    torch.manual_seed(0)
    head = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, len(LETTERS)))
    model = nn.Sequential(Embedding(), Block(), Block(), head)
    lay_out = layout(model)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)

    def compute_gradients():
        starts = torch.randint(len(TEXT), (BATCH, 1))
        batch = TOKENS[(starts + torch.arange(LENGTH + 1)) % len(TEXT)]
        logits, targets = model(lay_out(batch[:, :-1])), lay_out(batch[:, 1:])
        if layout is pipeline:
            targets = targets.to_global(logits.placement)
        loss = functional.cross_entropy(logits.flatten(0, 1), targets.flatten())
        optimizer.zero_grad()
        loss.backward()
        return loss

    with flow.record(model) as graph:
        loss = compute_gradients()
    losses = [loss.item()]
    while len(losses) < steps:
        optimizer.step()
        losses.append(compute_gradients().item())
    return losses, graph


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--steps", type=int, default=20, help="for each layout (default: 20)")
    parser.add_argument("--csv", type=Path, help="a file for the loss at every step")
    options = parser.parse_args()
    if options.steps < 1:
        parser.error("--steps must be at least 1")
    is_first = flow.env.get_rank() == 0

    if is_first:
        print("layout    first loss  last loss  from plain  bytes sent  bytes held")
    curves = {}
    for name, layout in LAYOUTS.items():
        losses, graph = train(layout, options.steps)
        curves[name] = losses
        row = f"{name:8}  {losses[0]:10.4f}  {losses[-1]:9.4f}"
        if layout is not plain:
            gap = max(abs(a - b) for a, b in zip(losses, curves["plain"], strict=True))
            row += f"  {gap:10.0e}  {graph.bytes:10,}  {max(graph.parameter_bytes()):10,}"
        if is_first:
            print(row)

    if is_first and options.csv:
        rows = zip(range(1, options.steps + 1), *curves.values(), strict=True)
        with options.csv.open("w", newline="") as file:
            csv.writer(file).writerows([("step", *curves), *rows])


if __name__ == "__main__":
    main()
