"""Attend causally over a split sequence, by passing blocks of keys and values round a ring.

    globaltensor run -n 4 ring_attention.py

A rank keeps its own block of queries, and meets one block of keys and values at a time. Moving a
split tensor from ranks [0, 1, 2, 3] to ranks [1, 2, 3, 0] hands each block to the next rank.

Let K have n bytes, like V, and count what all p ranks send together. In a turn of the ring every
block of K and V moves once, which is 2n, and after p-1 turns each rank has met them all. Backward
turns the ring the other way with their gradients. That makes 2 * 2(p-1)n.

Here autograd keeps every block that a rank has met. To save that memory, the published algorithm
sends K and V round again in backward.
"""

import math

import torch
from torch.nn import functional
from torch.testing import assert_close

import globaltensor as flow
from globaltensor.sbp import split

HEADS, TOKENS_PER_RANK, WIDTH = 2, 6, 8
BY_TOKEN = split(1)


def ring_attention(q, k, v):
    rank, size = flow.env.get_rank(), flow.env.get_world_size()
    positions = torch.arange(q.shape[1]).tensor_split(size)
    queries = q.to_local() / math.sqrt(WIDTH)
    # The online softmax keeps, for each query, the highest score so far. Relative to that score, it
    # keeps the sum of the weights and the sum of the weighted values.
    highest, total, mixed = torch.tensor(-math.inf), 0, 0

    for turn in range(size):
        if turn:
            ring = flow.placement("cpu", [(block + turn) % size for block in range(size)])
            k, v = k.to_global(ring), v.to_global(ring)
        # A block that is all in the future is masked and not skipped, because backward must take
        # the same steps on every rank.
        is_future = positions[(rank - turn) % size] > positions[rank].unsqueeze(1)
        scores = (queries @ k.to_local().mT).masked_fill(is_future, -math.inf)
        # The rank's own block comes first, so the highest score is finite from then on.
        earlier, highest = highest, highest.maximum(scores.detach().amax(2, keepdim=True))
        shrink, weights = (earlier - highest).exp(), (scores - highest).exp()
        total = shrink * total + weights.sum(2, keepdim=True)
        mixed = shrink * mixed + weights @ v.to_local()

    return flow.to_global(mixed / total, q.placement, BY_TOKEN)


def main():
    p, everyone = flow.env.get_world_size(), flow.placement.all("cpu")
    torch.manual_seed(0)
    plain_qkv = [torch.randn(HEADS, p * TOKENS_PER_RANK, WIDTH, requires_grad=True) for _ in "qkv"]
    plain_y = functional.scaled_dot_product_attention(*plain_qkv, is_causal=True)
    plain_y.square().sum().backward()

    qkv = [flow.tensor(x, placement=everyone, sbp=BY_TOKEN, requires_grad=True) for x in plain_qkv]
    with flow.record() as graph:
        y = ring_attention(*qkv)
        y.square().sum().backward()

    assert_close(y.detach().numpy(), plain_y.detach().numpy())
    for ours, theirs in zip(qkv, plain_qkv, strict=True):
        assert_close(ours.grad.numpy(), theirs.grad.numpy())
    n = plain_qkv[1].nbytes
    assert graph.bytes == 4 * (p - 1) * n
    if flow.env.get_rank() == 0:
        print(f"The ring matches plain torch, gradients too. With {p=} and {n=}:")
        print(f"sent {graph.bytes} bytes = 4(p-1)n")
        for each in graph.transfers:
            before, after = each.source.placement.ranks, each.target.placement.ranks
            print(f"  {each.phase:8}  {before} -> {after}  {each.bytes}")


if __name__ == "__main__":
    main()
