"""A matrix product that keeps its batch dimensions, which torch's own would flatten."""

import torch

_library = torch.library.Library("globaltensor", "FRAGMENT")
_library.define("matmul(Tensor a, Tensor b, str equation) -> Tensor")


def _multiply(a: torch.Tensor, b: torch.Tensor, equation: str) -> torch.Tensor:
    return torch.einsum(equation, a, b).contiguous()


_library.impl("matmul", _multiply, "CompositeExplicitAutograd")
matmul = torch.ops.globaltensor.matmul.default
