"""Runs a function on plain and on global tensors of one device, and compares them."""

from typing import NamedTuple

import torch
from layouts import assert_same, plain, spread

import globaltensor as flow

TOLERANCES = {torch.float16: 0.01, torch.float32: 1e-4, torch.float64: 1e-7}


class Run(NamedTuple):
    graph: object
    # The result, and then the gradients.
    values: list[torch.Tensor]
    has_drawn: bool


def compared(function, operands, device, dtype=torch.float64, ranks=None):
    """Check the result, the gradients and the state of the generator against plain torch.

    ``operands`` has a shape and then an SBP for each argument.
    """

    def outcome(function, tensors):
        torch.manual_seed(1)
        result, gradients = function(*tensors), []
        if result.requires_grad:
            gradients = torch.autograd.grad(result.sin().sum(), tensors, materialize_grads=True)
        return [result, *gradients], torch.rand(4, device=device).tolist()

    generator = torch.Generator().manual_seed(0)
    wholes = [torch.randn(x, generator=generator).to(dtype) for x in operands[::2]]
    ours = [spread(*pair, ranks).to(device) for pair in zip(wholes, operands[1::2], strict=True)]
    with torch.cuda.device(ours[0].device if device == "cuda" else -1):
        _, first_numbers = outcome(lambda: torch.ones(()), [])
        expected, next_numbers = outcome(function, [x.to(device).requires_grad_() for x in wholes])
        with flow.record() as graph:
            actual, our_next_numbers = outcome(function, [x.requires_grad_() for x in ours])
    assert (actual[0].device, our_next_numbers) == (expected[0].device, next_numbers)
    values = list(map(plain, actual))
    assert_close(values, [x.cpu() for x in expected], dtype)
    return Run(graph, values, next_numbers != first_numbers)


def assert_close(actual, expected, dtype):
    assert_same(actual, expected, rtol=TOLERANCES[dtype], atol=TOLERANCES[dtype])


def assert_like_cpu(function, operands, dtype=torch.float64, ranks=None):
    """CUDA gives the CPU's values, unless they are random, and its bytes. Return CUDA's record."""
    gpu, cpu = (compared(function, operands, device, dtype, ranks) for device in ("cuda", "cpu"))
    assert gpu.graph.bytes == cpu.graph.bytes, f"cuda:\n{gpu.graph}\ncpu:\n{cpu.graph}"
    if not gpu.has_drawn:
        assert_close(gpu.values, cpu.values, dtype)
    return gpu.graph
