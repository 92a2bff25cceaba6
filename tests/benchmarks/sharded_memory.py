"""Measure a rank's peak memory while Adam trains a model on four processes. Linux only."""

import argparse
import subprocess
import sys
from pathlib import Path

import torch
from resources import megabytes
from torch import nn

import globaltensor as flow

RANKS, UNITS, WIDTH, BATCH = 4, 16, 1024, 64
# The weights, their gradients and Adam's two moments.
COPIES = 4


def train(stage, width):
    """Return the MB of the weights."""
    with torch.device("meta"):
        blocks = [
            (nn.Linear(width, 4 * width), nn.Tanh(), nn.Linear(4 * width, width))
            for _ in range(UNITS)
        ]
        model = nn.Sequential(*(nn.Sequential(*block) for block in blocks))
    flow.to_global(model, flow.placement.all("meta"), flow.sbp.broadcast)
    if stage:
        flow.shard(model, units="*", stage=stage)
    for parameter in model.to_empty(device="cpu").parameters():
        nn.init.uniform_(parameter, -0.02, 0.02)
    optimizer = torch.optim.Adam(model.parameters())
    x = flow.randn(BATCH, width, placement=flow.placement.all("cpu"), sbp=flow.sbp.split(0))
    for _ in range(3):
        model(x).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad(set_to_none=False)
    return sum(parameter.nbytes for parameter in model.parameters()) / 2**20


def measure(stage):
    torch.set_num_threads(1)
    train(stage, width=8)  # so that all code is loaded
    Path("/proc/self/clear_refs").write_text("5")  # forget the peak so far
    idle = megabytes("VmRSS")
    weights = train(stage, WIDTH)
    if flow.env.get_rank() == 0:
        sizes = f"state {COPIES * weights:.0f} MB, one unit {weights / UNITS:.0f} MB"
        print(f"stage {stage or 'none'}: peak {megabytes('VmHWM') - idle:.0f} MB ({sizes})")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--stage", type=int, help=argparse.SUPPRESS)  # how ranks are started
    if (stage := parser.parse_args().stage) is not None:
        measure(stage)
        return
    launch = [
        sys.executable,
        "-m",
        "globaltensor",
        "run",
        "--backend",
        "processes",
        "-n",
        str(RANKS),
    ]
    for stage in "023":
        subprocess.run([*launch, __file__, "--stage", stage], check=True)


if __name__ == "__main__":
    main()
