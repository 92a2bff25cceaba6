"""One call of an operator as a rule sees it: shapes, dtypes and constants, but no values."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import torch

from globaltensor._torch_private import Operator, Packet, overloads, schema
from globaltensor._values.arguments import by_name, tensors_in
from globaltensor._values.box import Shape


class Operand(NamedTuple):
    # An input's argument name, or the position of an output among the declared results.
    slot: str | int
    shape: Shape
    dtype: torch.dtype


class Call:
    """An operator's arguments, which ``call[name]`` gives, and its results."""

    def __init__(self, op: Operator, args: Sequence[Any], kwargs: dict[str, Any], result: Any):
        self.op, self.args, self.kwargs = op, args, kwargs
        self.arguments = by_name(op, args, kwargs)
        results = result if len(schema(op).returned_arguments) > 1 else [result]
        self.inputs = list(_operands(self.arguments.items()))
        self.outputs = list(_operands(enumerate(results)))

    def __getitem__(self, name: str) -> Any:
        return self.arguments[name]

    @property
    def ndim(self) -> int:
        """How many dimensions the first operand has."""
        return len(self.inputs[0].shape)


def _operands(slots: Iterable[tuple[Any, Any]]) -> Iterator[Operand]:
    for slot, value in slots:
        for tensor in tensors_in([value]):
            yield Operand(slot, tuple(tensor.shape), tensor.dtype)


def like(*shape: int, dtype: torch.dtype = torch.float32) -> torch.Tensor:
    """Stand for a tensor in an example."""
    return torch.empty(shape, dtype=dtype, device="meta")


def ids(*shape: int) -> torch.Tensor:
    """Stand for a tensor of indices in an example."""
    return like(*shape, dtype=torch.int64)


def example_call(op: Operator | Packet | list[Operator], *args: Any, **kwargs: Any) -> Call:
    """Return the call of the first overload that takes these arguments."""
    errors = []
    for overload in op if isinstance(op, list) else overloads(op):
        try:
            return Call(overload, args, kwargs, overload(*args, **kwargs))
        except (RuntimeError, TypeError, IndexError) as error:
            errors.append(f"The example does not run {overload}: {str(error).splitlines()[0]}")
    raise ValueError("\n".join(errors))
