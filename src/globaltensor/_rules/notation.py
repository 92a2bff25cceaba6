"""The notation of rules, and the signatures that it stands for.

An *equation* names the dimensions of an operator's tensors, with one *term* for each tensor
argument and each result. The last term of a side also serves for any further tensors.

- A letter is a dimension that may be split. Each letter gives one signature: the tensors that have
  it are split there, inputs without it are broadcast, and outputs without it are partial sums. A
  dimension of size 1 that broadcasts counts as absent.
- ``_`` is a dimension that must stay whole.
- ``...`` is any number of dimensions that may be split. They line up from the right.

>>> from globaltensor._rules.call import example_call, like
>>> call = example_call(torch.ops.aten.mm, like(4, 6), like(6, 5))
>>> [str(signature) for signature in splits(parse("mk,kn->mn"), call)]
['S0, B -> S0', 'S1, S0 -> P', 'B, S1 -> S1']

A claim of *linearity* says which arguments may be partial sums. Spaces separate the alternatives.
``a+b`` lets two be partial together, or one if the other is None. ``a/b`` lets ``a`` be partial if
``b`` is a Python number.

>>> [str(signature) for signature in partial_sums(parse_linear("self mat2"), call)]
['P, B -> P', 'B, P -> P']
"""

import cmath
import math
import re
from collections.abc import Iterator, Sequence
from functools import lru_cache
from typing import NamedTuple, NoReturn

import torch  # noqa: F401 (for the examples)

from globaltensor._rules.call import Call
from globaltensor._torch_private import Operator, schema
from globaltensor._values.sbp import Sbp, broadcast, partial_sum, short_name, split

WHOLE = "_"
# A letter, WHOLE, or for a dimension of `...`, its position from the right.
Label = str | int


class Signature(NamedTuple):
    """SBPs along one axis of a placement under which the operator needs no communication."""

    inputs: tuple[Sbp, ...]
    outputs: tuple[Sbp, ...]
    # If not 0, the split dimensions differ in size, and line up only if the pieces divide this.
    granule: int = 0
    # If not 0, the operands are cut anew to suit a result of this length, which none may lack.
    most_pieces: int = 0

    def __str__(self) -> str:
        sides = (", ".join(map(short_name, side)) for side in (self.inputs, self.outputs))
        return " -> ".join(sides)


class Term(NamedTuple):
    before: str
    dots: str
    after: str

    def labels(self, ndim: int) -> list[Label] | None:
        """Return a label for each dimension, or None if the term cannot have so many."""
        unnamed = ndim - len(self.before) - len(self.after)
        if unnamed < 0 or (unnamed and not self.dots):
            return None
        return [*self.before, *range(unnamed, 0, -1), *self.after]


class Equation(NamedTuple):
    inputs: tuple[Term, ...]
    outputs: tuple[Term, ...]


class Linearity(NamedTuple):
    summands: frozenset[str]
    # It must be a number, since a tensor might hold zeros.
    divisor: str


@lru_cache(maxsize=1024)
def parse(text: str) -> Equation:
    """Return the equation that ``text`` spells.

    >>> parse("mk,kn->mj")
    Traceback (most recent call last):
    ValueError: The equation 'mk,kn->mj' is malformed: no input has the letter 'j'. ...
    """

    def refuse(problem: str) -> NoReturn:
        raise ValueError(
            f"The equation {text!r} is malformed: {problem}. Name each dimension with a letter, "
            "or with _ if it must stay whole, as in 'mk,kn->mn' or '..._->..._'."
        )

    def term(spelled: str) -> Term:
        before, dots, after = spelled.partition("...")
        letters = (before + after).replace(WHOLE, "")
        if letters and not letters.isalpha():
            refuse(f"{spelled!r} has something other than letters, _ and one ...")
        if len(set(letters)) < len(letters):
            refuse(f"{spelled!r} has a letter twice")
        return Term(before, dots, after)

    sides = text.replace(" ", "").split("->")
    if len(sides) != 2:
        refuse("it needs one -> between the inputs and the outputs")
    equation = Equation(*(tuple(map(term, side.split(","))) for side in sides))
    if strays := sorted(set(sides[1]) - set(sides[0]) - {WHOLE, ",", "."}):
        refuse(f"no input has the letter {strays[0]!r}")
    return equation


def parse_linear(text: str) -> tuple[Linearity, ...]:
    claims = []
    for claim in re.sub(r" *([+/]) *", r"\1", text).split():
        if not re.fullmatch(r"\w+(\+\w+)*(/\w+)?", claim):
            raise ValueError(
                f"linear={text!r} is malformed. Name arguments, as in 'self', 'self mat2' for "
                "either of two, or 'self+other' for two together."
            )
        summands, _, divisor = claim.partition("/")
        claims.append(Linearity(frozenset(summands.split("+")), divisor))
    return tuple(claims)


def tensor_arguments(op: Operator) -> list[str]:
    """Return the names of the arguments that the input terms stand for, in order."""
    return [argument.name for argument in schema(op).arguments if argument.takes_tensors]


def labels_of(equation: Equation, call: Call) -> list[list[Label]] | None:
    """Label the dimensions of every input and output. None means that the call does not fit."""
    names, (left, right) = tensor_arguments(call.op), equation
    terms = [left[min(names.index(str(x.slot)), len(left) - 1)] for x in call.inputs]
    terms += [right[min(int(x.slot), len(right) - 1)] for x in call.outputs]
    labels = []
    for term, tensor in zip(terms, (*call.inputs, *call.outputs), strict=True):
        if (own := term.labels(len(tensor.shape))) is None:
            return None
        labels.append(own)
    return labels


def splits(equation: Equation, call: Call) -> Iterator[Signature]:
    """Yield a signature for each label. The call must fit the equation."""
    labels = labels_of(equation, call)
    assert labels is not None
    shapes = [tensor.shape for tensor in (*call.inputs, *call.outputs)]
    lacking = [broadcast] * len(call.inputs) + [partial_sum] * len(call.outputs)
    for label in dict.fromkeys(label for own in labels for label in own if label != WHOLE):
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


def partial_sums(claims: Sequence[Linearity], call: Call) -> Iterator[Signature]:
    """Yield a signature for each claim that holds for the call."""
    if not all(map(is_plain_factor, _numbers(call))):
        return
    for summands, divisor in claims:
        if any(operand.slot == divisor for operand in call.inputs):
            continue
        varying = [operand for operand in call.inputs if operand.slot in summands]
        # A change of dtype rounds each term, which is not the same as rounding their sum.
        one_dtype = len({operand.dtype for operand in (*varying, *call.outputs)}) == 1
        given = {name for name in summands if call[name] is not None}
        if one_dtype and varying and {operand.slot for operand in varying} == given:
            inputs = tuple(partial_sum if x.slot in summands else broadcast for x in call.inputs)
            yield Signature(inputs, (partial_sum,) * len(call.outputs))


def all_broadcast(call: Call) -> Signature:
    """Return the signature that every operator has."""
    return Signature((broadcast,) * len(call.inputs), (broadcast,) * len(call.outputs))


def is_plain_factor(number: complex) -> bool:
    """Return whether multiplying or dividing each term by ``number`` does so to their sum."""
    return number != 0 and cmath.isfinite(number)


def _numbers(call: Call) -> Iterator[complex]:
    values = (call[each.name] for each in schema(call.op).arguments if each.takes_number)
    return (value for value in values if isinstance(value, int | float | complex))
