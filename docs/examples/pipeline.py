"""Fit a sine wave with a planned pipeline of one stage for each rank, in micro-batches.

    globaltensor run -n 3 pipeline.py

The model grows with the number of ranks.
"""

import argparse

import torch
from torch import nn
from torch.nn import functional

import globaltensor as flow
from globaltensor.sbp import broadcast

WIDTH, MICRO_BATCHES = 16, 2


class Net(nn.Module):
    def __init__(self, stages):
        super().__init__()
        self.stages = stages
        self.widen = nn.Linear(1, WIDTH)
        self.layers = nn.ModuleList(nn.Linear(WIDTH, WIDTH) for _ in stages)
        self.narrow = nn.Linear(WIDTH, 1)

    def forward(self, x):
        x = self.widen(x)
        for layer, stage in zip(self.layers, self.stages, strict=True):
            x = flow.on_placement(x + layer(x).tanh(), stage)
        return self.narrow(x)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--steps", type=int, default=40, help="(default: 40)")
    options = parser.parse_args()

    stages = [flow.placement("cpu", [rank]) for rank in range(flow.env.get_world_size())]
    is_first = flow.env.get_rank() == 0
    torch.manual_seed(0)
    x = torch.linspace(-3, 3, 64).unsqueeze(1)
    inputs = flow.to_global(x, stages[0], broadcast).chunk(MICRO_BATCHES)
    targets = flow.to_global(x.sin(), stages[-1], broadcast).chunk(MICRO_BATCHES)

    plan = flow.plan(Net(stages), inputs[0], default=stages[-1])
    optimizer = torch.optim.Adam(plan.parameters(), lr=0.01)
    if is_first:
        for name, placement in plan.placements.items():
            if name.endswith("weight"):
                print(f"{name:15}  {placement}")

    for step in range(1, options.steps + 1):
        # No loss is read until the end of the step, as that would make the stages wait.
        losses = [
            functional.mse_loss(plan(part), target) / MICRO_BATCHES
            for part, target in zip(inputs, targets, strict=True)
        ]
        optimizer.zero_grad()
        for loss in losses:
            loss.backward()
        optimizer.step()
        if step == 1 or step % 10 == 0:
            total = sum(losses).item()
            if is_first:
                print(f"step {step:3}  loss {total:.4f}")


if __name__ == "__main__":
    main()
