"""What a rule is, and how it yields signatures.

A rule's equation names the dimensions of an operator's tensors, as in ``"mk,kn->mn"``. Each letter
gives one signature: tensors that have the letter are split there, inputs without it are broadcast,
and outputs without it are partial sums. ``_`` is a dimension that must stay whole, and ``...``
stands for any number of dimensions, which broadcast.
"""

import cmath
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from globaltensor._torch_private import Operator, schema
from globaltensor._values.box import Box, Shape
from globaltensor._values.sbp import Sbp, broadcast, partial_sum, short_name, split


class Signature(NamedTuple):
    """SBPs along one axis of a placement under which the operator needs no communication."""

    inputs: tuple[Sbp, ...]
    outputs: tuple[Sbp, ...]
    # If not 0, the split dimensions differ in size, and line up only if the pieces divide this.
    granule: int = 0

    def __str__(self) -> str:
        sides = (", ".join(map(short_name, side)) for side in (self.inputs, self.outputs))
        return " -> ".join(sides)


class Operand(NamedTuple):
    # An input's argument name, or the position of an output among the declared results.
    slot: str | int
    shape: Shape
    dtype: torch.dtype


class Call:
    """An operator's arguments by name, and its results. Only shapes and dtypes are looked at."""

    def __init__(self, op: Operator, args: Sequence[Any], kwargs: dict[str, Any], result: Any):
        self.op = op
        self.arguments = bind(op, args, kwargs)
        results = result if len(schema(op).returned_arguments) > 1 else [result]
        self.inputs = list(_operands(self.arguments.items()))
        self.outputs = list(_operands(enumerate(results)))

    def __getitem__(self, name: str) -> Any:
        return self.arguments[name]


class Pieces(NamedTuple):
    """What a kernel may know about the pieces of the calling rank."""

    input_shapes: Sequence[Shape]
    input_boxes: Sequence[Box]
    output_shapes: Sequence[Shape]
    # An idle rank does not run the kernel, and its pieces of the results are zeros.
    is_idle: bool


Kernel = Callable[..., Any]


@dataclass(frozen=True)
class Rule:
    # None means that the operator reads no values, so it accepts any input.
    equation: str | Callable[[Call], str] | None
    # Arguments for one call, with `like(...)` for tensors. The docs and the tests start from it.
    example: tuple[Any, ...] = ()
    # Each entry lists arguments in which the operator is linear when they vary together.
    # After a slash comes an argument that must be a number, since a tensor might hold zeros.
    linear: tuple[str, ...] = ()
    # Runs in place of the operator on pieces, as `kernel(pieces, op, *args, **kwargs)`.
    kernel: Kernel | None = None

    def equation_for(self, call: Call) -> str | None:
        return self.equation(call) if callable(self.equation) else self.equation

    def signatures(self, call: Call) -> list[Signature]:
        """Return every signature but the one in which all tensors are broadcast."""
        equation = self.equation_for(call)
        if equation is None:
            return list(_inherited(call))
        return [*_splits(equation, call), *_partial_sums(self.linear, call)]


def bind(op: Operator, args: Sequence[Any], kwargs: dict[str, Any]) -> dict[str, Any]:
    """Return every argument of a call by name, in the declared order."""
    return {
        argument.name: args[at] if at < len(args) else kwargs.get(argument.name, argument.default)
        for at, argument in enumerate(schema(op).arguments)
    }


def all_broadcast(call: Call) -> Signature:
    return Signature((broadcast,) * len(call.inputs), (broadcast,) * len(call.outputs))


def _operands(slots: Any) -> Iterator[Operand]:
    for slot, value in slots:
        for item in value if isinstance(value, list | tuple) else [value]:
            if isinstance(item, torch.Tensor):
                yield Operand(slot, tuple(item.shape), item.dtype)


def _splits(equation: str, call: Call) -> Iterator[Signature]:
    declared = schema(call.op)
    slots = [argument.name for argument in declared.arguments if argument.takes_tensors]
    left, right = (side.split(",") for side in equation.split("->"))
    # The last term of a side also serves for any further tensors.
    terms = [left[min(slots.index(str(x.slot)), len(left) - 1)] for x in call.inputs]
    terms += [right[min(int(x.slot), len(right) - 1)] for x in call.outputs]
    shapes = [operand.shape for operand in (*call.inputs, *call.outputs)]
    labels = [_labels(term, len(shape)) for term, shape in zip(terms, shapes, strict=True)]
    if any(len(own) != len(shape) for own, shape in zip(labels, shapes, strict=True)):
        return
    lacking = [broadcast] * len(call.inputs) + [partial_sum] * len(call.outputs)
    for label in dict.fromkeys(label for own in labels for label in own if label != "_"):
        dims = {at: own.index(label) for at, own in enumerate(labels) if label in own}
        sizes = {shapes[at][dim] for at, dim in dims.items()} - {1} or {1}
        sbp = tuple(
            split(dims[at]) if at in dims and shapes[at][dims[at]] in sizes else otherwise
            for at, otherwise in enumerate(lacking)
        )
        granule = math.gcd(*sizes) if len(sizes) > 1 else 0
        inputs, outputs = sbp[: len(call.inputs)], sbp[len(call.inputs) :]
        if set(inputs) != {broadcast}:
            yield Signature(inputs, outputs, granule)


def _labels(term: str, ndim: int) -> list[str | int]:
    before, dots, after = term.partition("...")
    unnamed = range(ndim - len(before) - len(after) if dots else 0, 0, -1)
    return [*before, *unnamed, *after]


def _partial_sums(linear: Sequence[str], call: Call) -> Iterator[Signature]:
    if not all(map(is_plain_factor, _numbers(call))):
        return
    for group in linear:
        summands, _, divisor = group.partition("/")
        if any(operand.slot == divisor for operand in call.inputs):
            continue
        names = summands.split("+")
        varying = [operand for operand in call.inputs if operand.slot in names]
        # A change of dtype rounds each term, which is not the same as rounding their sum.
        one_dtype = len({operand.dtype for operand in (*varying, *call.outputs)}) == 1
        if one_dtype and {operand.slot for operand in varying} == set(names):
            inputs = tuple(partial_sum if x.slot in names else broadcast for x in call.inputs)
            yield Signature(inputs, (partial_sum,) * len(call.outputs))


def is_plain_factor(number: complex) -> bool:
    """Return whether multiplying or dividing each term by ``number`` does so to their sum."""
    return number != 0 and cmath.isfinite(number)


def _numbers(call: Call) -> Iterator[complex]:
    for argument in schema(call.op).arguments:
        if argument.takes_number and isinstance(
            value := call[argument.name], int | float | complex
        ):
            yield value


def _inherited(call: Call) -> Iterator[Signature]:
    """Keep a split that the result can have. Anything else becomes broadcast."""
    (source,), (result,) = call.inputs, call.outputs
    for dim in range(len(source.shape)):
        yield Signature((split(dim),), (split(dim) if dim < len(result.shape) else broadcast,))
    yield Signature((partial_sum,), (broadcast,))
