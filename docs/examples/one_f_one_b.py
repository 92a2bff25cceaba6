"""Run a pipeline on the 1F1B schedule, in which each stage alternates forward and backward.

    globaltensor run -n 4 one_f_one_b.py

A micro-batch enters every second tick, goes up the p stages and comes down again, one stage in each
tick. Stage s sees it again 2(p-s)-1 ticks after its forward, so it holds the activations of at most
p-s micro-batches. If all forwards ran first, it would hold those of all m.

Let an activation have n bytes, and count what all ranks send together. Each micro-batch crosses the
p-1 borders between stages, and its gradient crosses them back: 2m(p-1)n, as on any schedule.
"""

import copy

import torch
from torch import nn
from torch.testing import assert_close

import globaltensor as flow
from globaltensor.sbp import broadcast

MICRO_BATCHES, ROWS, WIDTH = 6, 4, 8


def timetable(p):
    """Return, for each tick, what each busy stage does: "F" or "B", and to which micro-batch."""
    ticks = [{} for _ in range(2 * (MICRO_BATCHES + p - 1))]
    for micro in range(MICRO_BATCHES):
        for stage in range(p):
            ticks[2 * micro + stage][stage] = "F", micro
            ticks[2 * micro + 2 * p - 1 - stage][stage] = "B", micro
    return ticks


def run_pipeline(layers, stages, batches):
    """Add up the gradients. Return the losses, and the most activations that each stage held."""
    last, losses, most_held = len(stages) - 1, [], [0] * len(stages)
    held, arrived = [{} for _ in stages], {}
    for tick in timetable(len(stages)):
        # Every rank runs every stage's step, but works out only shapes for those of other ranks.
        leaving = {}
        for stage, (phase, micro) in tick.items():
            if phase == "F":
                x = arrived[stage].requires_grad_() if stage else batches[micro]
                y = layers[stage](x)
                # The detach cuts autograd's graph, so that a backward covers only one stage.
                if stage < last:
                    leaving[stage + 1] = y.detach()
                else:
                    y = y.square().sum()
                    losses.append(y.detach())
                held[stage][micro] = x, y
                most_held[stage] = max(most_held[stage], len(held[stage]))
            else:
                x, y = held[stage].pop(micro)
                y.backward(arrived[stage] if stage < last else None)
                if stage:
                    leaving[stage - 1] = x.grad
        # A send makes both its ranks wait. With none until now, processes have worked side by side.
        arrived = {stage: tensor.to_global(stages[stage]) for stage, tensor in leaving.items()}
    return losses, most_held


def main():
    p = flow.env.get_world_size()
    stages = [flow.placement("cpu", [rank]) for rank in range(p)]
    torch.manual_seed(0)
    plain = nn.Sequential(*(nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.Tanh()) for _ in stages))
    layers = copy.deepcopy(plain)
    for layer, stage in zip(layers, stages, strict=True):
        flow.to_global(layer, stage, broadcast)
    x = torch.randn(MICRO_BATCHES, ROWS, WIDTH)
    plain_losses = plain(x).square().sum((1, 2))
    plain_losses.sum().backward()

    with flow.record() as graph:
        losses, most_held = run_pipeline(layers, stages, flow.to_global(x, stages[0], broadcast))

    assert_close(torch.stack(losses).numpy(), plain_losses.detach().numpy())
    for ours, theirs in zip(layers.parameters(), plain.parameters(), strict=True):
        assert_close(ours.grad.numpy(), theirs.grad.numpy())
    m, n = MICRO_BATCHES, x[0].nbytes
    assert graph.bytes == 2 * m * (p - 1) * n
    assert most_held == [min(p - stage, m) for stage in range(p)]
    if flow.env.get_rank() == 0:
        for stage, most in enumerate(most_held):
            steps = ("{}{}".format(*tick.get(stage, "..")) for tick in timetable(p))
            print(f"stage {stage}:", *steps, f" holds {most}")
        print(f"The pipeline matches plain torch, gradients too. With {p=}, {m=} and {n=}:")
        print(f"sent {graph.bytes} bytes = 2m(p-1)n")


if __name__ == "__main__":
    main()
