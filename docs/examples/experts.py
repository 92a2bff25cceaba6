"""Route tokens to a mixture of experts, one on each rank, with no padding and no token dropped.

    globaltensor run -n 4 experts.py

The experts get different numbers of tokens, and the last of several gets none. No SBP describes
such pieces, so the exchange is local code inside local_map.

Let a token have t bytes, and count what all p ranks send together. Only the m tokens whose expert
is on another rank move. Each goes there and comes back, and so does its gradient: 4mt. Every rank
has a copy of the router, of r bytes, whose gradient is all-reduced: 2(p-1)r.
"""

import torch
from torch.testing import assert_close

import globaltensor as flow
from globaltensor.sbp import broadcast, split

TOKENS, WIDTH = 20, 8
# Of the tokens, the router and the experts.
SBPS = [split(0), broadcast, split(0)]


class AllToAll(torch.autograd.Function):
    """Give part i to rank i, and return the part that each rank has for this one."""

    @staticmethod
    def forward(ctx, *parts):
        # comm.all_to_all needs parts of one shape, whereas a send takes its shape along.
        rank, arrived = flow.env.get_rank(), list(parts)
        for other, part in enumerate(parts):
            if other > rank:  # of each pair, the lower rank sends first
                flow.comm.send(part, other)
            if other != rank:
                arrived[other] = flow.comm.recv(other)
            if other < rank:
                flow.comm.send(part, other)
        return tuple(arrived)

    @staticmethod
    def backward(ctx, *grads):
        return AllToAll.apply(*grads)


def route(tokens, router):
    """Return the probability and the number of each token's expert."""
    open_experts = max(flow.env.get_world_size() - 1, 1)  # so that one gets no tokens
    return (tokens @ router).softmax(1)[:, :open_experts].max(1)


def mix_on_one_rank(tokens, router, experts):
    """Sort this rank's tokens by expert, have the experts answer them, and undo the sort."""
    gates, chosen = route(tokens, router)
    order = chosen.argsort()
    counts = chosen.bincount(minlength=flow.env.get_world_size())
    arrived = AllToAll.apply(*tokens[order].split(counts.tolist()))
    # An expert with no tokens runs too, as its rank must take part in backward's exchanges.
    answers = (torch.cat(arrived) @ experts[0]).tanh()
    returned = AllToAll.apply(*answers.split([len(part) for part in arrived]))
    return gates.unsqueeze(1) * torch.cat(returned)[order.argsort()]


def main():
    p, everyone = flow.env.get_world_size(), flow.placement.all("cpu")
    torch.manual_seed(0)
    shapes = [(TOKENS, WIDTH), (WIDTH, p), (p, WIDTH, WIDTH)]
    tokens, router, experts = plain = [torch.randn(shape, requires_grad=True) for shape in shapes]
    gates, chosen = route(tokens, router)
    plain_y = gates.unsqueeze(1) * torch.einsum("ti,tio->to", tokens, experts[chosen]).tanh()
    plain_y.square().sum().backward()

    inputs = [
        flow.tensor(x, placement=everyone, sbp=sbp, requires_grad=True)
        for x, sbp in zip(plain, SBPS, strict=True)
    ]
    with flow.record() as graph:
        y = flow.local_map(mix_on_one_rank, in_sbp=SBPS, out_sbp=split(0))(*inputs)
        y.square().sum().backward()

    assert_close(y.detach().numpy(), plain_y.detach().numpy())
    for ours, theirs in zip(inputs, plain, strict=True):
        assert_close(ours.grad.numpy(), theirs.grad.numpy())
    # A conversion is in every rank's graph, but a send only in its sender's.
    own_sends = graph.bytes_by_role().get("local", 0)
    all_sends = torch.tensor(own_sends)
    flow.comm.all_reduce(all_sends)
    sent = graph.bytes - own_sends + all_sends.item()
    m = sum((part != rank).sum().item() for rank, part in enumerate(chosen.tensor_split(p)))
    t, r = tokens[0].nbytes, router.nbytes
    assert sent == 4 * m * t + 2 * (p - 1) * r
    if flow.env.get_rank() == 0:
        print("tokens for each expert:", chosen.bincount(minlength=p).tolist())
        print(f"The mixture matches plain torch, gradients too. With {p=}, {m=}, {t=} and {r=}:")
        print(f"sent {sent} bytes = 4mt + 2(p-1)r")


if __name__ == "__main__":
    main()
