"""What one training step of a Llama-shaped model would cost, on a "meta" placement.

    python tests/benchmarks/shapes_only.py                     # 6.7 billion parameters, 8 x 8 ranks
    python tests/benchmarks/shapes_only.py --grids 1x8 2x8 4x8 8x8

The first axis of the grid splits the batch, and the second the weights, as Megatron does. Every
rank records the whole step. Each grid runs in a new process, so that its peak memory is its own.
"""

import argparse
import multiprocessing
import resource
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

import globaltensor as flow
from globaltensor.sbp import broadcast, split


class Sizes(NamedTuple):
    layers: int = 32
    width: int = 4096
    hidden: int = 11008
    heads: int = 32
    vocabulary: int = 32000
    length: int = 2048


class Block(nn.Module):
    def __init__(self, sizes):
        super().__init__()
        width, hidden, self.heads = sizes.width, sizes.hidden, sizes.heads
        self.norm1, self.norm2 = nn.RMSNorm(width), nn.RMSNorm(width)
        self.q, self.k, self.v, self.o = (nn.Linear(width, width, bias=False) for _ in range(4))
        self.gate, self.up = (nn.Linear(width, hidden, bias=False) for _ in range(2))
        self.down = nn.Linear(hidden, width, bias=False)

    def forward(self, x, cos, sin):
        def heads(y):
            return y.unflatten(-1, (self.heads, -1)).transpose(1, 2)

        def rotated(y):
            first, second = y.chunk(2, dim=-1)
            return y * cos + torch.cat([-second, first], dim=-1) * sin

        y = summing_gradients(self.norm1(x))
        q, k, v = rotated(heads(self.q(y))), rotated(heads(self.k(y))), heads(self.v(y))
        attended = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + self.o(attended.transpose(1, 2).flatten(2))
        y = summing_gradients(self.norm2(x))
        return x + self.down(F.silu(self.gate(y)) * self.up(y))


class Llama(nn.Module):
    def __init__(self, sizes):
        super().__init__()
        self.embedding = nn.Embedding(sizes.vocabulary, sizes.width)
        self.blocks = nn.ModuleList(Block(sizes) for _ in range(sizes.layers))
        self.norm = nn.RMSNorm(sizes.width)
        self.head = nn.Linear(sizes.width, sizes.vocabulary, bias=False)
        size = sizes.width // sizes.heads
        rates = 10000 ** -(torch.arange(0, size, 2) / size)
        angles = torch.outer(torch.arange(sizes.length), rates).repeat(1, 2)
        self.register_buffer("cos", angles.cos())
        self.register_buffer("sin", angles.sin())

    def forward(self, tokens):
        x = self.embedding(tokens).to_global(sbp=tokens.sbp)
        for block in self.blocks:
            x = block(x, self.cos, self.sin)
        return self.head(summing_gradients(self.norm(x)))


def summing_gradients(x):
    """Megatron's ``f``: nothing in forward, and one all-reduce in backward."""
    return x.to_global(grad_sbp=x.sbp)


BY_OUTPUT = ("*.q.*", "*.k.*", "*.v.*", "*.gate.*", "*.up.*", "head.*", "embedding.*")
BY_INPUT = ("*.o.*", "*.down.*")


def training_step(sizes, grid, device="meta"):
    """Run on every rank: forward, backward and an update, on one sequence for each row of ranks."""
    placement = flow.placement(device, np.arange(np.prod(grid)).reshape(grid))
    with torch.device(device):
        model = Llama(sizes).to(torch.bfloat16)
    flow.to_global(model, placement, [broadcast, broadcast])
    layouts = dict.fromkeys(BY_OUTPUT, (broadcast, split(0)))
    flow.to_global(model, sbp=layouts | dict.fromkeys(BY_INPUT, (broadcast, split(1))))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    tokens = flow.zeros(
        grid[0], sizes.length, dtype=torch.int64, placement=placement, sbp=[split(0), broadcast]
    )
    with flow.record(model) as graph:
        F.cross_entropy(model(tokens).flatten(0, 1), tokens.flatten()).backward()
        optimizer.step()
    return graph


def measure(sizes, grid):
    began, began_on_cpu = time.perf_counter(), time.process_time()
    graph, *_ = flow.simulate(lambda: training_step(sizes, grid), grid[0] * grid[1])
    cpu, wall = time.process_time() - began_on_cpu, time.perf_counter() - began
    unit = 1 if sys.platform == "darwin" else 1024
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit
    roles = ", ".join(f"{role} {gigabytes(n)}" for role, n in graph.bytes_by_role().items())
    return (
        f"{grid[0]} x {grid[1]} ranks: {cpu:.1f} s of CPU, {wall:.1f} s in all, "
        f"peak memory {gigabytes(peak)}\n"
        f"  {len(graph.ops):,} operators ({sum(op.fallback for op in graph.ops)} fallbacks), "
        f"{len(graph.transfers):,} transfers\n"
        f"  sent {gigabytes(graph.bytes)}: {roles}\n"
        f"  the fullest rank holds {gigabytes(max(graph.parameter_bytes()))} of parameters "
        f"and {gigabytes(max(graph.gradient_bytes()))} of gradients"
    )


def gigabytes(count):
    return f"{count / 1e9:,.2f} GB"


def positive(text):
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text} is not positive")
    return int(text)


def grid_of(text):
    rows, columns = map(positive, text.split("x"))
    return rows, columns


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--grids", type=grid_of, nargs="+", default=[(8, 8)], metavar="ROWSxCOLS")
    parser.add_argument("--layers", type=positive, default=Sizes().layers)
    options = parser.parse_args()
    for grid in options.grids:
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            print(process.submit(measure, Sizes(options.layers), grid).result(), flush=True)


if __name__ == "__main__":
    main()
