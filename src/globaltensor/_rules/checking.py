"""A user's rule, which is believed only as far as it has been tried on numbers."""

from collections.abc import Callable, Iterator, Sequence
from functools import reduce
from itertools import product, repeat
from typing import Any

import torch

from globaltensor._rules.call import Call, like
from globaltensor._rules.notation import WHOLE, Signature, labels_of, tensor_arguments
from globaltensor._rules.rule import Rule
from globaltensor._torch_private import schema
from globaltensor._values.arguments import operands, substitute, tensors_in, written_operands
from globaltensor._values.sbp import Sbp, broadcast, partial_sum, split_dim
from globaltensor._world.rank_state import generators_kept

# By the number of ranks, how large the terms of a partial sum are. Small ones show an added
# constant, and large ones a bound.
_TERM_SIZES = {2: 1, 3: 100, 5: 1}
# Each of those counts cuts this unevenly.
_SHORT_LENGTH = 7
_MOST_ELEMENTS_GROWN = 2**20


class CheckedRule(Rule):
    """Raises ``ValueError`` unless every signature gives the right result for the example."""

    is_built_in = False

    def __init__(self, example: Call, equation: str, linear: str) -> None:
        args, kwargs = as_meta(example.args, example.kwargs)
        super().__init__(example.op, equation, linear=linear, examples=[(*args, kwargs)])
        given = operands(example.args, example.kwargs)
        self._device = next((x.device for x in given if not x.is_meta), torch.device("cpu"))
        if problem := (
            self._misfit(example)
            or self._wrong_signature(example, given)
            or self._wrong_signature(example, self._grown(example), must_run=False)
        ):
            claim = f"{equation!r}" + (f" with linear={linear!r}" if linear else "")
            raise ValueError(f"The rule {claim} is wrong for {example.op}: {problem}")
        self._kind = self._kind_of(example)

    @property
    def is_pointwise(self) -> bool:
        return False  # not for all arguments, for all we know

    def covers(self, call: Call) -> bool:
        """Another ``dim``, say, can make the equation wrong, so try it on a small such call."""
        if not super().covers(call) or any(each.granule for each in self.signatures(call)):
            return False
        is_like_example = self._kind_of(call) == self._kind
        return is_like_example or not self._wrong_signature(call, self._shrunk(call))

    def _kind_of(self, call: Call) -> Any:
        """Return all that the truth of the rule may depend on, which is all but the sizes."""
        constants = substitute((), call.arguments, repeat(torch.Tensor))[1]
        tensors = [(len(x.shape), x.dtype.is_floating_point) for x in call.inputs]
        return constants, tensors, self.signatures(call)

    def _misfit(self, example: Call) -> str:
        names, equation = tensor_arguments(example.op), self.equation_for(example)
        results = max(len(schema(example.op).returned_arguments), 1)
        if len(equation.inputs) > len(names) or len(equation.outputs) > results:
            return f"it has too many terms for the arguments {names} and {results} result(s)."
        if not super().covers(example):
            inputs, outputs = ([x.shape for x in xs] for xs in (example.inputs, example.outputs))
            return f"its terms do not have the dimensions of the example, {inputs} -> {outputs}."
        claimed = {name for each in self.linear for name in (*each.summands, each.divisor) if name}
        if strays := claimed - set(names):
            return f"{min(strays)!r} is none of its tensor arguments, which are {names}."
        for signature in self.signatures(example):
            if signature.granule:
                return f"the dimensions that the signature {signature} splits differ in size."
            pairs = zip(signature.inputs, example.inputs, strict=True)
            if any((d := split_dim(sbp)) is not None and x.shape[d] < 2 for sbp, x in pairs):
                return f"the example is too small to try {signature}. Give each dimension 2 items."
        return ""

    def _shrunk(self, call: Call) -> list[torch.Tensor]:
        longest = _telling_length(call)
        return self._resized(call, lambda size: min(size, longest))

    def _grown(self, call: Call) -> list[torch.Tensor]:
        ndim = max(1, *(len(x.shape) for x in call.inputs))
        length = min(_telling_length(call), int(_MOST_ELEMENTS_GROWN ** (1 / ndim)))
        return self._resized(call, lambda size: 1 if size == 1 else length)

    def _resized(self, call: Call, change: Callable[[int], int]) -> list[torch.Tensor]:
        """Return meta operands with other sizes in the dimensions that may be split."""
        resized, labels = [], labels_of(self.equation_for(call), call) or []
        for x, own in zip(call.inputs, labels, strict=False):
            sizes = zip(own, x.shape, strict=True)
            shape = [size if label == WHOLE else change(size) for label, size in sizes]
            resized.append(like(*shape, dtype=x.dtype))
        return resized

    @generators_kept()  # the operator may draw without declaring it
    def _wrong_signature(
        self, call: Call, given: Sequence[torch.Tensor], must_run: bool = True
    ) -> str:
        generator, refusal = torch.Generator().manual_seed(0), None
        trials = []
        for wholes in _values_to_try(given, self._device, generator):
            try:
                trials.append((wholes, _run(call, wholes)))
            except Exception as error:  # random values may be outside the operator's domain
                refusal = error
        if must_run and not trials:
            return f"it cannot be tried, as the operator raises {refusal!r}."
        for signature, trial, ranks in product(self.signatures(call), trials, _TERM_SIZES):
            if problem := _disagreement(call, signature, *trial, ranks, generator):
                return f"under the signature {signature} on {ranks} ranks, {problem}."
        return ""


def _telling_length(call: Call) -> int:
    """An integer argument may be a distance along a dimension, so let pieces be longer than any."""
    listed = (x if isinstance(x, list | tuple) else [x] for x in call.arguments.values())
    reach = max((abs(x) for items in listed for x in items if type(x) is int), default=0)
    return _SHORT_LENGTH + 6 * reach  # still uneven on two and on three ranks


def as_meta(args: Sequence[Any], kwargs: dict[str, Any]) -> tuple[Sequence[Any], dict[str, Any]]:
    return substitute(args, kwargs, [x.detach().to("meta") for x in operands(args, kwargs)])


def _values_to_try(
    given: Sequence[torch.Tensor], device: torch.device, generator: torch.Generator
) -> Iterator[list[torch.Tensor]]:
    """An example of ones would let many a wrong rule pass, so random values are tried too."""

    def drawn(x: torch.Tensor, low: float) -> torch.Tensor:
        if x.is_floating_point() or x.is_complex():
            return (low + _noise(x, generator).abs() * (1 - low)).to(device, x.dtype)
        return _noise(x, generator).ge(1).to(device, x.dtype) if x.is_meta else x

    if not any(x.is_meta for x in given):
        yield [x.detach() for x in given]
    for low in (-1.0, 0.1):
        yield [drawn(x, low) for x in given]


def _noise(model: torch.Tensor, generator: torch.Generator) -> torch.Tensor:
    """Return numbers between -1 and 1, or for integers, from 0 to 2."""
    uniform = torch.rand(model.shape, dtype=torch.float64, generator=generator)
    is_exact = not (model.is_floating_point() or model.is_complex())
    return (uniform * 3 if is_exact else uniform * 2 - 1).to(model.dtype)


def _run(call: Call, tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    """Return the results, and then the operands that were written."""
    tensors = [x.clone() for x in tensors]
    args, kwargs = substitute(call.args, call.kwargs, tensors)
    results = tensors_in([call.op(*args, **kwargs)])
    return results + [tensors[at] for at in written_operands(call.op, args, kwargs)]


def _disagreement(
    call: Call,
    signature: Signature,
    wholes: Sequence[torch.Tensor],
    expected: Sequence[torch.Tensor],
    ranks: int,
    generator: torch.Generator,
) -> str:
    pairs = zip(wholes, signature.inputs, strict=True)
    pieces = [_pieces(whole, sbp, ranks, generator) for whole, sbp in pairs]
    # A rank that has no items is idle, so its kernel never runs.
    if any(own[0].numel() and not own[-1].numel() for own in pieces):
        return ""
    try:
        results = [_run(call, own) for own in zip(*pieces, strict=True)]
    except Exception as error:
        return f"the operator raises {error!r} on the pieces"
    written = written_operands(call.op, call.args, call.kwargs)
    claimed = [*signature.outputs, *(signature.inputs[at] for at in written)]
    for at, (whole, sbp) in enumerate(zip(expected, claimed, strict=True)):
        actual = [own[at] for own in results]
        wanted = _pieces(whole, broadcast if sbp == partial_sum else sbp, ranks, generator)
        if [x.shape for x in actual] != [x.shape for x in wanted]:
            shapes, due = ([tuple(x.shape) for x in side] for side in (actual, wanted))
            return f"the pieces of the result have the shapes {shapes}, and not {due}"
        scale = max(_largest(x) for x in (whole, *actual))
        actual = [reduce(torch.add, actual)] * ranks if sbp == partial_sum else actual
        if not all(map(_is_close, actual, wanted, repeat(scale))):
            return "the pieces of the result do not make up the result for whole tensors"
    return ""


def _pieces(
    whole: torch.Tensor, sbp: Sbp, ranks: int, generator: torch.Generator
) -> Sequence[torch.Tensor]:
    if (dim := split_dim(sbp)) is not None:
        return whole.tensor_split(ranks, dim)
    if sbp == broadcast:
        return [whole] * ranks
    terms = [_noise(whole, generator).to(whole.device) for _ in range(ranks - 1)]
    if whole.dtype == torch.bool:  # whose sum is a logical or
        return [whole, *(whole & term for term in terms)]
    terms = [term * _TERM_SIZES[ranks] for term in terms]
    return [reduce(torch.sub, terms, whole), *terms]


def _largest(x: torch.Tensor) -> float:
    return float(x.to(torch.complex128).abs().nan_to_num(0, 0, 0).max()) if x.numel() else 0.0


def _is_close(actual: torch.Tensor, wanted: torch.Tensor, scale: float) -> bool:
    """Half of the digits must agree, as pieces are summed in another order."""
    if not (wanted.is_floating_point() or wanted.is_complex()):
        return torch.equal(actual, wanted)
    tolerance = torch.finfo(wanted.dtype).eps ** 0.5 * scale
    return torch.allclose(actual, wanted, rtol=0, atol=tolerance, equal_nan=True)
