"""Run a transformer's MLP with Megatron's tensor parallelism, and then with sequence parallelism.

    globaltensor run -n 4 sequence_parallel.py

Both split the hidden units. Tensor parallelism keeps the whole sequence on every rank around the
MLP. Sequence parallelism splits it there, so that a rank has only its own tokens to normalize.

Let x have n bytes, and count what all p ranks send together. Tensor parallelism all-reduces the
output in forward and the gradient of the input in backward: 2 * 2(p-1)n. Sequence parallelism cuts
each all-reduce into an all-gather and a reduce-scatter: 4 * (p-1)n, which is the same. But a rank
now has only its tokens' term of the gradients of the norm and of the last bias. If those weights
have w bytes, adding up the terms costs 2(p-1)w more.
"""

import copy

import torch
from torch import nn
from torch.nn import functional
from torch.testing import assert_close

import globaltensor as flow
from globaltensor.sbp import broadcast, split

LENGTH, WIDTH = 20, 8


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = nn.LayerNorm(WIDTH)
        self.up, self.down = nn.Linear(WIDTH, 4 * WIDTH), nn.Linear(4 * WIDTH, WIDTH)

    def forward(self, x):
        return x + self.down(functional.gelu(self.up(self.norm(x))))


def parallel_forward(block, x):
    """Do what ``block(x)`` does. The comments are for an ``x`` that is split by token."""
    # Every hidden unit needs every token: an all-gather, and in backward a reduce-scatter.
    normed = block.norm(x).to_global(sbp=broadcast, grad_sbp=x.sbp)
    hidden = functional.gelu(block.up(normed))
    # Each rank has one term of the output: a reduce-scatter, and in backward an all-gather.
    terms = functional.linear(hidden, block.down.weight)
    return x + terms.to_global(sbp=x.sbp, grad_sbp=broadcast) + block.down.bias


def run_and_compare(sbp):
    """Run forward and backward with ``x`` under ``sbp``, and return the recorded graph."""
    torch.manual_seed(0)
    plain = Block()
    plain_x, plain_y_grad = torch.randn(2, LENGTH, WIDTH)
    plain_y = plain(plain_x.requires_grad_())

    everyone = flow.placement.all("cpu")
    block = flow.to_global(copy.deepcopy(plain), everyone, broadcast)
    # A hidden unit is a row of up.weight and a column of down.weight.
    flow.to_global(block, sbp={"up.*": split(0), "down.weight": split(1)})
    x = flow.tensor(plain_x, placement=everyone, sbp=sbp, requires_grad=True)
    y_grad = flow.tensor(plain_y_grad, placement=everyone, sbp=sbp)
    # Under strict, an operator that would communicate unasked raises instead.
    with flow.record() as graph, flow.strict():
        y = parallel_forward(block, x)
        y.backward(y_grad)

    plain_y.backward(plain_y_grad)
    assert_close(y.detach().numpy(), plain_y.detach().numpy())
    for ours, theirs in zip([x, *block.parameters()], [plain_x, *plain.parameters()], strict=True):
        assert_close(ours.grad.numpy(), theirs.grad.numpy())
    return graph


def main():
    p, itemsize = flow.env.get_world_size(), torch.float32.itemsize
    n, w = LENGTH * WIDTH * itemsize, 3 * WIDTH * itemsize
    tensor, sequence = run_and_compare(broadcast), run_and_compare(split(0))
    assert tensor.bytes == 4 * (p - 1) * n
    assert sequence.bytes == 4 * (p - 1) * n + 2 * (p - 1) * w
    if flow.env.get_rank() == 0:
        print(f"Both match plain torch, gradients too. With {p=}, {n=} and {w=}:")
        print(f"tensor parallelism sent {tensor.bytes} bytes = 4(p-1)n")
        print(f"sequence parallelism sent {sequence.bytes} bytes = 4(p-1)n + 2(p-1)w")
        for each in sequence.transfers:
            print(f"  {each.phase:8}  {each.kind:14}  {each.role:11}  {each.bytes:5}")


if __name__ == "__main__":
    main()
