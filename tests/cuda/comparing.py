"""Runs a function on plain and on global tensors of one device, and compares them."""

import torch
from layouts import assert_same, spread

import globaltensor as flow

ROUGH = {"rtol": 0.03, "atol": 0.03}
TOLERANCES = {
    torch.float16: ROUGH,
    torch.bfloat16: ROUGH,
    torch.float32: {"rtol": 1e-3, "atol": 1e-3},
}


def compared(function, operands, device, dtype=torch.float64, ranks=None):
    """Check the result, the gradients and the next random number. Return the record.

    ``operands`` has a shape and then an SBP for each argument.
    """

    def outcome(tensors):
        torch.manual_seed(1)
        result, gradients = function(*tensors), []
        if result.requires_grad:
            loss = result.float().sin().sum()
            gradients = torch.autograd.grad(loss, tensors, materialize_grads=True)
        return [result, *gradients, torch.rand((), device=device)]

    generator = torch.Generator().manual_seed(0)
    wholes = [torch.randn(x, generator=generator).to(dtype) for x in operands[::2]]
    ours = [spread(*pair, ranks).to(device) for pair in zip(wholes, operands[1::2], strict=True)]
    with torch.cuda.device(ours[0].device if device == "cuda" else -1):
        expected = outcome([x.to(device).requires_grad_() for x in wholes])
        with flow.record() as graph:
            actual = outcome([x.requires_grad_() for x in ours])
    assert actual[0].device == expected[0].device
    assert_same(on_cpu(actual), on_cpu(expected), **TOLERANCES.get(dtype, {}))
    return graph


def on_cpu(tensors):
    return [x.detach().cpu() for x in tensors]


def assert_like_cpu(*case, **options):
    """Both devices give the values of plain torch, and CUDA sends no more than the CPU."""
    on_gpu, on_host = (compared(*case, device, **options) for device in ("cuda", "cpu"))
    assert on_gpu.bytes == on_host.bytes, f"cuda:\n{on_gpu}\ncpu:\n{on_host}"
