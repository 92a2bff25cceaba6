"""Tell two spirals apart with data parallelism, and resume on any number of ranks.

    globaltensor run -n 2 spirals.py --checkpoint spirals.pt

Each rank makes only its own rows of the data.
"""

import argparse
from pathlib import Path

import torch
from torch.nn import functional

import globaltensor as flow
from globaltensor import nn
from globaltensor.sbp import broadcast, split

POINTS = 200


def own_rows():
    index = torch.arange(POINTS).tensor_split(flow.env.get_world_size())[flow.env.get_rank()]
    labels, radius = index % 2, 0.5 + 2.5 * index / POINTS
    angle = 2.5 * radius + torch.pi * labels
    return torch.stack([radius * angle.cos(), radius * angle.sin()], dim=1), labels


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--steps", type=int, default=40, help="in all runs (default: 40)")
    parser.add_argument("--checkpoint", type=Path, help="a file to resume from, and to write")
    options = parser.parse_args()

    everyone = flow.placement.all("cpu")
    points, labels = flow.to_global(own_rows(), everyone, split(0))
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(2, 64), nn.ReLU(), nn.Linear(64, 2))
    model.to_global(everyone, broadcast)
    optimizer = flow.optim.Adam(model.parameters(), lr=0.05)

    step = 0
    # Only rank 0 may have the file, so B gives every rank its answer.
    found = flow.tensor(options.checkpoint is not None and options.checkpoint.exists())
    if found.to_global(everyone, broadcast):
        state = flow.load(options.checkpoint, global_src_rank=0)
        model.load_state_dict(state["model"])
        flow.load_state_dict(optimizer, state["optimizer"])
        step = state["step"]

    while step < options.steps:
        step += 1
        logits = model(points)
        loss = functional.cross_entropy(logits, labels)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        if step == 1 or step % 10 == 0:
            right = (logits.argmax(1) == labels).sum()
            line = f"step {step:3}  loss {loss.item():.4f}  right {right.item()} of {POINTS}"
            if flow.env.get_rank() == 0:
                print(line)

    if options.checkpoint:
        state = {"model": model.state_dict(), "optimizer": optimizer.state_dict(), "step": step}
        flow.save(state, options.checkpoint, global_dst_rank=0)


if __name__ == "__main__":
    main()
