"""Time globaltensor, DTensor and hand-written torch.distributed, in turns, on two processes.

Run it as `python tests/benchmarks/speed.py [--rounds N] [-k TEXT]`.
"""

import argparse
import contextlib
import os
import statistics
import subprocess
import sys
import time

import numpy as np
import torch
import torch.distributed as dist
import transformers
from torch.distributed import tensor as dtensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import globaltensor as flow

# Megatron's layout: the dimension along which each projection's weight is split.
MEGATRON = {"q": 0, "k": 0, "v": 0, "o": 1, "gate": 0, "up": 0, "down": 1}


class Ours:
    name = "globaltensor"

    def __init__(self):
        self.placement = flow.placement.all("cpu")
        kinds = flow.sbp.split(0), flow.sbp.split(1), flow.sbp.broadcast, flow.sbp.partial_sum
        self.sbp = dict(zip(["S0", "S1", "B", "P"], kinds, strict=True))

    def from_piece(self, piece, sbp):
        return flow.to_global(piece, self.placement, self.sbp[sbp])

    def convert(self, x, source, target):
        return x.to_global(sbp=self.sbp[target])

    def finish(self, x):
        return x.to_local()

    def mean(self, x, sbp):
        return x.mean()

    def sum_gradient(self, weight):
        """Backward has done that."""

    def tensor_parallel(self, model, ids):
        """Split the model in place. Return its input, and a block in which to run it."""
        flow.to_global(model, self.placement, self.sbp["B"])
        patterns = {f"*.{name}_proj.weight": self.sbp[f"S{dim}"] for name, dim in MEGATRON.items()}
        flow.to_global(model, sbp=patterns)
        return self.from_piece(ids, "B"), lambda: flow.global_mode(self.placement)


class DTensor(Ours):
    name = "DTensor"

    def __init__(self):
        self.mesh = dtensor.init_device_mesh("cpu", (2,))
        kinds = dtensor.Shard(0), dtensor.Shard(1), dtensor.Replicate(), dtensor.Partial()
        self.sbp = dict(zip(["S0", "S1", "B", "P"], kinds, strict=True))

    def from_piece(self, piece, sbp):
        return dtensor.DTensor.from_local(piece, self.mesh, [self.sbp[sbp]])

    def convert(self, x, source, target):
        return x.redistribute(self.mesh, [self.sbp[target]])

    def tensor_parallel(self, model, ids):
        styles = ColwiseParallel, RowwiseParallel
        plan = {
            path: styles[MEGATRON[path.rpartition(".")[2].removesuffix("_proj")]]()
            for path, _ in model.named_modules()
            if path.endswith("_proj")
        }
        parallelize_module(model, self.mesh, plan)
        return ids, contextlib.nullcontext


class ByHand:
    name = "by hand"

    def from_piece(self, piece, sbp):
        return piece

    def convert(self, x, source, target):
        rank, peer = dist.get_rank(), 1 - dist.get_rank()
        if (source, target) == ("P", "B"):
            total = x if x.requires_grad else x.clone()
            dist.all_reduce(total.data)
            return total
        if target == "B" and x.nbytes < 2**16:  # only when small does it beat sending directly
            result = x.new_empty(2 * len(x), x.shape[1])
            dist.all_gather_single(result, x)
            return result
        parts = [x, x] if target == "B" else x.chunk(2, int(target[1]))
        rows, columns = parts[rank].shape
        result = x.new_empty(rows * (1 if source == "P" else 2), columns)
        theirs = result if source == "P" else result.chunk(2)[peer]
        transfers = dist.irecv(theirs, peer), dist.isend(parts[peer].contiguous(), peer)
        if source != "P":
            result.chunk(2)[rank].copy_(parts[rank])
        for transfer in transfers:
            transfer.wait()
        return result.add_(parts[rank]) if source == "P" else result

    def finish(self, x):
        return x

    def mean(self, x, sbp):
        return x.mean() if sbp == "B" else x.mean() / 2

    def sum_gradient(self, weight):
        dist.all_reduce(weight.grad)


def made(peer, rows, columns, sbp):
    torch.manual_seed(0)
    whole = torch.randn(rows, columns) / columns**0.5
    piece = whole.chunk(2, int(sbp[1]))[dist.get_rank()].clone() if sbp[0] == "S" else whole
    return peer.from_piece(piece.contiguous(), sbp)


def operator(function, second="S0", requires_grad=False):
    def prepare(peer):
        a, b = made(peer, 16, 16, "S0").requires_grad_(requires_grad), made(peer, 16, 16, second)
        return lambda: function(a, b)

    return prepare


def conversion(source, target, side):
    def prepare(peer):
        x = made(peer, side, side, source)

        def convert():
            y = peer.convert(x, source, target)
            peer.finish(y)[0, 0].item()  # waits for a transfer that is still under way
            return y

        return convert

    return prepare


def training(sbp, batch, width):
    def prepare(peer):
        x = made(peer, batch, width, sbp[0])
        up = torch.nn.Parameter(made(peer, width, 4 * width, sbp[1]))
        down = torch.nn.Parameter(made(peer, 4 * width, width, sbp[2]))
        optimizer = torch.optim.SGD([up, down], lr=0.1)

        def step():
            y = torch.matmul(torch.matmul(x, up).relu(), down)
            y = peer.convert(y, "P", "B") if sbp == TENSOR else y
            peer.mean(y * y, sbp[0]).backward()
            for weight in (up, down) if sbp == DATA else ():
                peer.sum_gradient(weight)
            optimizer.step()
            optimizer.zero_grad()
            return up

        return step

    return prepare


def llama(peer):
    if isinstance(peer, ByHand):
        return None
    torch.manual_seed(0)
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2}
    heads = {"num_attention_heads": 8, "num_key_value_heads": 4}
    config = transformers.LlamaConfig(vocab_size=256, use_cache=False, **sizes, **heads)
    model = transformers.LlamaForCausalLM(config)
    ids, block = peer.tensor_parallel(model, torch.randint(256, (4, 32)))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)

    def step():
        with block():
            model(input_ids=ids, labels=ids).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return model.model.layers[0].self_attn.q_proj.weight

    return step


DATA, TENSOR = ("S0", "B", "B"), ("B", "S1", "S0")
# Each has a way to prepare it, and the number of calls in one timing.
WORKLOADS = {
    "add 16x16": (operator(lambda a, b: a + b), 2000),
    "matmul 16x16": (operator(torch.matmul, "B"), 2000),
    "relu 16x16": (operator(lambda a, b: a.relu()), 2000),
    "add 16x16, with a gradient": (operator(lambda a, b: a + b, requires_grad=True), 2000),
    "add 16x16, in place": (operator(lambda a, b: a.add_(b)), 2000),
    "S0->B 1 KB": (conversion("S0", "B", 16), 100),
    "S0->B 16 MB": (conversion("S0", "B", 2048), 4),
    "P->B 16 MB": (conversion("P", "B", 2048), 4),
    "S0->S1 16 MB": (conversion("S0", "S1", 2048), 4),
    "P->S0 16 MB": (conversion("P", "S0", 2048), 4),
    "data-parallel step, small": (training(DATA, 32, 32), 30),
    "tensor-parallel step, small": (training(TENSOR, 32, 32), 30),
    "data-parallel step, large": (training(DATA, 256, 512), 4),
    "tensor-parallel step, large": (training(TENSOR, 256, 512), 4),
    "tensor-parallel step, Llama": (llama, 4),
}


def seconds(work, calls):
    dist.barrier()
    start = time.perf_counter()
    for _ in range(calls):
        work()
    return (time.perf_counter() - start) / calls


def check_agreement(peers, works):
    pieces = [peer.finish(work()).tolist() for peer, work in zip(peers, works, strict=True)]
    for piece in pieces[1:]:
        np.testing.assert_allclose(piece, pieces[0], rtol=1e-6, atol=1e-8)


def ratio(ours, theirs):
    low, middle, high = statistics.quantiles([a / b for a, b in zip(ours, theirs, strict=True)])
    return f"{middle:.2f} ({low:.2f}-{high:.2f})"


def run_rank(rounds, keyword):
    torch.set_num_threads(1)
    dist.init_process_group("gloo")
    peers = Ours(), DTensor(), ByHand()
    ratios = [f"/ {peer.name}" for peer in peers[1:]]
    lines = [["median us (quartiles)", *(peer.name for peer in peers), *ratios]]
    for name, (prepare, calls) in WORKLOADS.items():
        if keyword in name:
            works = [work for peer in peers if (work := prepare(peer))]
            check_agreement(peers[: len(works)], works)
            timings = [[seconds(work, calls) for work in works] for _ in range(rounds + 1)]
            ours, *others = by_peer = list(zip(*timings[1:], strict=True))  # one round warms up
            medians = [f"{statistics.median(times) * 1e6:.1f}" for times in by_peer]
            medians += [""] * (len(peers) - len(works))
            lines.append([name, *medians, *(ratio(ours, theirs) for theirs in others)])
    if dist.get_rank() == 0:
        for name, *cells in lines:
            print(f"{name:28}" + "".join(f"{cell:>20}" for cell in cells))
    dist.destroy_process_group()


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rounds", type=int, default=21)
    parser.add_argument("-k", default="", metavar="TEXT", help="only workloads with this text")
    options = parser.parse_args()
    if options.rounds < 2:
        parser.error("quartiles need at least 2 rounds")
    if not any(options.k in name for name in WORKLOADS):
        parser.error(f"no workload matches {options.k!r}; there are: {'; '.join(WORKLOADS)}")
    if "RANK" in os.environ:
        return run_rank(options.rounds, options.k)
    launch = ["-m", "globaltensor", "run", "--backend", "processes", "-n", "2"]
    return subprocess.call([sys.executable, *launch, *sys.argv])


if __name__ == "__main__":
    sys.exit(main())
