"""What a rule is: an equation, a claim of linearity, and examples that the tests run."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from globaltensor._rules.call import Call, example_call
from globaltensor._rules.notation import (
    Equation,
    Signature,
    labels_of,
    parse,
    parse_linear,
    partial_sums,
    splits,
)
from globaltensor._torch_private import Operator, Packet
from globaltensor._values.box import Box, Shape
from globaltensor._values.sbp import broadcast, partial_sum, split

# One overload, or a packet for all of its overloads that do not write to `out`.
Target = Operator | Packet
# Arguments, with `like(...)` for tensors. A dict at the end holds keyword arguments.
Example = tuple[Any, ...]


class Pieces(NamedTuple):
    """What a kernel may know about the pieces of the calling rank."""

    input_shapes: Sequence[Shape]
    input_boxes: Sequence[Box]
    output_shapes: Sequence[Shape]


# Runs in place of the operator on pieces, as `kernel(pieces, op, *args, **kwargs)`.
Kernel = Callable[..., Any]
# For a view: the part of its operand that it shows, and a kernel that takes it from that part.
Window = Callable[[Call], tuple[Box, Kernel]]


class Rule:
    reads_values = True
    is_built_in = True
    # Whether a rank has something to do though its piece of some operand is empty.
    serves_empty_pieces = False

    def __init__(
        self,
        ops: Target | list[Target],
        equation: str | Callable[[Call], str],
        *,
        linear: str = "",
        kernel: Kernel | None = None,
        window: Window | None = None,
        examples: Sequence[Example] = (),
    ) -> None:
        self.ops = ops if isinstance(ops, list) else [ops]
        self.equation = parse(equation) if isinstance(equation, str) else equation
        self.linear = parse_linear(linear)
        self.kernel, self.window, self.examples = kernel, window, examples

    def covers(self, call: Call) -> bool:
        """Return whether the rule holds for this call. If not, it runs on whole tensors."""
        return labels_of(self.equation_for(call), call) is not None

    def signatures(self, call: Call) -> list[Signature]:
        """Return every signature but the one in which all tensors are broadcast."""
        return [*splits(self.equation_for(call), call), *partial_sums(self.linear, call)]

    def equation_for(self, call: Call) -> Equation:
        return parse(self.equation(call)) if callable(self.equation) else self.equation

    def example_calls(self, op: Target) -> list[Call]:
        examples = map(split_example, self.examples)
        return [example_call(op, *args, **kwargs) for args, kwargs in examples]

    @property
    def is_pointwise(self) -> bool:
        return self.reads_values and self.equation == POINTWISE.equation


class LinearIfSmallerRule(Rule):
    """For a linear operator whose result may be larger than its operand, and so dearer to sum."""

    def signatures(self, call: Call) -> list[Signature]:
        grows = math.prod(call.outputs[0].shape) > math.prod(call.inputs[0].shape)
        return [x for x in super().signatures(call) if not (grows and partial_sum in x.inputs)]


class ResizingRule(Rule):
    """For a slice or a join, whose ``dim`` may be split though its length changes.

    The pieces are cut anew to suit the result, so only the items between the old and the new cuts
    change rank.
    """

    serves_empty_pieces = True

    def signatures(self, call: Call) -> list[Signature]:
        found, shape = super().signatures(call), call.outputs[0].shape
        if not shape or call.arguments.get("step", 1) != 1:
            return found
        along = split(call["dim"] % len(shape))
        recut = Signature((along,) * len(call.inputs), (along,), most_pieces=shape[call["dim"]])
        is_resized = not any(each.outputs == recut.outputs for each in found)
        return [*found, recut] if is_resized and recut.most_pieces else found


class ShapeOnlyRule(Rule):
    """For an operator that reads no values of its one operand, and so accepts any layout."""

    reads_values, serves_empty_pieces = False, True

    def __init__(self, ops: Target | list[Target], **options: Any) -> None:
        super().__init__(ops, "...->...", **options)

    def signatures(self, call: Call) -> list[Signature]:
        """Keep a split that the result can have. Anything else becomes broadcast."""
        (result,) = call.outputs
        kept = [
            Signature((split(dim),), (split(dim) if dim < len(result.shape) else broadcast,))
            for dim in range(call.ndim)
        ]
        return [*kept, Signature((partial_sum,), (broadcast,))]


class RandomRule(Rule):
    """For an operator whose random numbers depend on positions in the whole, but on no values.

    If it draws, each rank runs it on whole tensors that are zero outside its pieces.
    """

    @property
    def is_pointwise(self) -> bool:
        return False  # whether it draws depends on its numbers


def split_example(example: Example) -> tuple[Sequence[Any], dict[str, Any]]:
    """Return the positional and the keyword arguments."""
    has_keywords = bool(example) and isinstance(example[-1], dict)
    return (example[:-1], example[-1]) if has_keywords else (example, {})


# The rule of every operator that torch tags as pointwise, unless a table says more.
POINTWISE = Rule([], "...->...")
