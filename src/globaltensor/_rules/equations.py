"""Equations that depend on an operator's arguments."""

import math
from collections.abc import Callable, Collection, Iterable

from globaltensor._rules.rule import Call

Equation = Callable[[Call], str]


def letters(ndim: int, whole: Collection[int] = ()) -> str:
    """Return a letter for each dimension, or ``_`` for those in ``whole``."""
    return "".join("_" if dim in whole else chr(ord("a") + dim) for dim in range(ndim))


def named_dims(dims: int | Iterable[int] | None, ndim: int) -> set[int]:
    """Return the dimensions that a ``dim`` argument means. None and an empty list mean all."""
    listed = [dims] if isinstance(dims, int) else list(dims or range(ndim))
    return {dim % ndim for dim in listed} if ndim else set()


def _ndim(call: Call) -> int:
    return len(call.inputs[0].shape)


def _without(term: str, dims: Collection[int]) -> str:
    return "".join(letter for dim, letter in enumerate(term) if dim not in dims)


def _resized(call: Call) -> set[int]:
    """Return the dimensions in which the call's tensors differ."""
    shapes = [operand.shape for operand in (*call.inputs, *call.outputs)]
    return {dim for dim, sizes in enumerate(zip(*shapes, strict=False)) if len(set(sizes)) > 1}


def along(call: Call) -> str:
    """The operator works along ``dim`` or ``dims``, and alike at every other index."""
    dims = named_dims(call.arguments.get("dim", call.arguments.get("dims")), _ndim(call))
    term = letters(_ndim(call), dims | _resized(call))
    return f"{term}->{term}"


def sliced(call: Call) -> str:
    term = letters(_ndim(call), _resized(call))
    return f"{term}->{term}"


def padded(call: Call) -> str:
    term = "..." + "_" * (len(call["pad"]) // 2)
    return f"{term}->{term}"


def reduced(call: Call, summed: bool = False) -> str:
    ndim = _ndim(call)
    dims = named_dims(call.arguments.get("dim"), ndim)
    kept = letters(ndim, dims)
    result = kept if len(call.outputs[0].shape) == ndim else _without(kept, dims)
    return f"{letters(ndim) if summed else kept}->{result}"


def summed(call: Call) -> str:
    return reduced(call, summed=True)


def inserted(call: Call) -> str:
    """The result has one more dimension, at ``dim``."""
    ndim = _ndim(call) + 1
    dims = named_dims(call["dim"], ndim)
    return f"{_without(letters(ndim), dims)}->{letters(ndim, dims)}"


def index_selected(call: Call) -> str:
    term = letters(_ndim(call), named_dims(call["dim"], _ndim(call)))
    return f"{term},_->{term}"


def permuted(call: Call) -> str:
    term = letters(_ndim(call))
    order = list(call.arguments.get("dims", range(len(term))))
    if "dims" not in call.arguments and term:
        first, second = call.arguments.get("dim0", 0), call.arguments.get("dim1", -1)
        order[first], order[second] = order[second], order[first]
    return f"{term}->{''.join(term[dim] for dim in order)}"


def reshaped(call: Call) -> str:
    """Two dimensions correspond if the dimensions before them have equally many elements."""

    def starts(shape: tuple[int, ...]) -> list[tuple[int, bool]]:
        return [(math.prod(shape[:dim]), size == 1) for dim, size in enumerate(shape)]

    source, result = starts(call.inputs[0].shape), starts(call.outputs[0].shape)
    shared = [] if 0 in call.inputs[0].shape else [start for start in source if start in result]

    def term(own: list[tuple[int, bool]]) -> str:
        return "".join(
            letters(len(source))[source.index(start)]
            if start in shared and own.index(start) == dim
            else "_"
            for dim, start in enumerate(own)
        )

    return f"{term(source)}->{term(result)}"


def biased(result: str, factors: str) -> Equation:
    """A product, plus a first operand that broadcasts to its shape."""
    return lambda call: f"{result[len(result) - _ndim(call) :]},{factors}->{result}"


def _convolution_terms(call: Call, split_inputs: bool) -> tuple[str, str, str, str]:
    """Return the terms of the input, the weight, the bias and the output."""
    space = "_" * (call["weight"].ndim - 2)
    i, o = ("i" if split_inputs else "_", "o") if call["groups"] == 1 else ("_", "_")
    return f"n{i}{space}", (i + o if call["transposed"] else o + i) + space, o, f"n{o}{space}"


def convolved(call: Call) -> str:
    # With split input channels, every rank would add the bias.
    return "{},{},{}->{}".format(*_convolution_terms(call, call["bias"] is None))


def convolved_backward(call: Call) -> str:
    return "{3},{0},{1}->{0},{1},{2}".format(*_convolution_terms(call, not call["output_mask"][2]))


def layer_normalized(template: str) -> Equation:
    """``{}`` in the template stands for the normalized dimensions."""
    return lambda call: template.replace("{}", "_" * len(call["normalized_shape"]))


def batched(template: str) -> Equation:
    """``{}`` in the template stands for a tensor of which only the batch, ``n``, may be split."""
    return lambda call: template.replace("{}", "n" + "_" * (_ndim(call) - 1))


def attended(template: str) -> Equation:
    """``h`` is the heads, and ``m`` the mask, which has all four dimensions or the last two."""

    def equation(call: Call) -> str:
        mask = call["attn_mask"]
        return template.replace("m", "__" if mask is not None and mask.ndim == 2 else "bh__")

    return equation


def embedded_backward(call: Call) -> str:
    batch = "_" * call["indices"].ndim if call["scale_grad_by_freq"] else "..."
    return f"{batch}d,{batch}->_d"


def nll(template: str) -> Equation:
    """``l`` is the loss, which has the target's dimensions unless it is summed."""

    def equation(call: Call) -> str:
        is_backward = "grad_output" in call.arguments
        if call["reduction"] == 1 and not is_backward:  # a mean of means would be wrong
            return "->"
        space = letters(max(call["target"].ndim - 1, 0))
        loss = "n*" if call["reduction"] == 0 else ""
        return template.replace("l", loss).replace("*", space)

    return equation


def elementwise_loss(call: Call) -> str:
    return "...->..." if call["reduction"] == 0 else "->"
