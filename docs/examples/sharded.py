"""Train an autoencoder whose weights, gradients and optimizer state are split, as in ZeRO.

    globaltensor run -n 4 sharded.py

The data has 32 features that depend on only 4 numbers, so a code of 8 can hold it.
"""

import argparse

import torch
from torch.nn import functional

import globaltensor as flow
from globaltensor import nn
from globaltensor.sbp import broadcast, split

FEATURES, CAUSES, CODE, BATCH = 32, 4, 8, 64


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--steps", type=int, default=40, help="(default: 40)")
    options = parser.parse_args()

    everyone = flow.placement.all("cpu")
    is_first = flow.env.get_rank() == 0
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(FEATURES, CODE), nn.Tanh(), nn.Linear(CODE, FEATURES))
    flow.shard(model.to_global(everyone, broadcast), units="*")  # each layer is gathered by itself
    optimizer = flow.optim.Adam(model.parameters(), lr=0.03)
    mixing = flow.randn(CAUSES, FEATURES, placement=everyone, sbp=broadcast) / CAUSES

    def train_on_a_batch():
        x = flow.randn(BATCH, CAUSES, placement=everyone, sbp=split(0)) @ mixing
        loss = functional.mse_loss(model(x), x)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        return loss

    for step in range(1, options.steps + 1):
        loss = train_on_a_batch()
        if step == 1 or step % 10 == 0:
            line = f"step {step:3}  loss {loss.item():.4f}"
            if is_first:
                print(line)

    with flow.record(model) as graph:
        train_on_a_batch()
    if is_first:
        print("bytes of weights on each rank:", graph.parameter_bytes())
        print("bytes sent in a step:", graph.bytes_by_role())


if __name__ == "__main__":
    main()
