"""Equations that depend on an operator's arguments. Each is shown with one call."""

import math
from collections.abc import Callable, Collection, Iterable
from string import ascii_letters

import torch

from globaltensor._rules.call import Call, Operand, example_call, ids, like  # noqa: F401 (examples)
from globaltensor._rules.notation import WHOLE, tensor_arguments
from globaltensor._torch_private import schema

aten = torch.ops.aten
# Torch allows 64 dimensions.
_LETTERS = ascii_letters + "".join(map(chr, range(0x3B1, 0x3BD)))
NO_REDUCTION, MEAN, SUM = range(3)  # a loss's `reduction`


def letters(ndim: int, whole: Collection[int] = ()) -> str:
    """Return a letter for each dimension, or ``_`` for those in ``whole``."""
    return "".join(WHOLE if dim in whole else _LETTERS[dim] for dim in range(ndim))


def named_dims(dims: int | Iterable[int] | None, ndim: int) -> set[int]:
    """Return the dimensions that a ``dim`` argument means. None and an empty list mean all."""
    listed = [dims] if isinstance(dims, int) else list(dims or range(ndim))
    return {dim % ndim for dim in listed} if ndim else set()


def _without(term: str, dims: Collection[int]) -> str:
    return "".join(letter for dim, letter in enumerate(term) if dim not in dims)


def resized_dims(call: Call) -> set[int]:
    """Return the dimensions in which the call's tensors differ."""
    shapes = [operand.shape for operand in (*call.inputs, *call.outputs)]
    return {dim for dim, sizes in enumerate(zip(*shapes, strict=False)) if len(set(sizes)) > 1}


def _term_by_term(call: Call, term: Callable[[Operand], str]) -> str:
    terms = {x.slot: term(x) for x in (*call.inputs, *call.outputs)}
    slots = tensor_arguments(call.op), range(len(schema(call.op).returned_arguments))
    return "->".join(",".join(terms.get(slot, "") for slot in side) for side in slots)


def no_split(call: Call) -> str:
    """Every dimension must stay whole.

    >>> no_split(example_call(aten.mv, like(4, 6), like(6)))
    '__,_->_'
    """
    return _term_by_term(call, lambda x: WHOLE * len(x.shape))


def along_dim(call: Call) -> str:
    """The operator works along ``dim`` or ``dims``, and alike at every other index.

    >>> along_dim(example_call(aten.cumsum, like(3, 4, 6), 1))
    'a_c->a_c'
    """
    dims = named_dims(call.arguments.get("dim", call.arguments.get("dims")), call.ndim)
    term = letters(call.ndim, dims | resized_dims(call))
    return f"{term}->{term}"


def resizing(call: Call) -> str:
    """A dimension whose size changes must stay whole.

    >>> resizing(example_call(aten.slice.Tensor, like(4, 6), 1, 2, 5))
    'a_->a_'
    """
    term = letters(call.ndim, resized_dims(call))
    return f"{term}->{term}"


def repeating(call: Call) -> str:
    """A dimension that is repeated must stay whole.

    >>> repeating(example_call(aten.repeat, like(4, 6), [3, 1, 2]))
    'b_->_b_'
    """
    times = call["repeats"]
    added = len(times) - call.ndim
    term = letters(len(times), [dim for dim, each in enumerate(times) if each != 1 or dim < added])
    return f"{term[added:]}->{term}"


def padding(call: Call) -> str:
    """``pad`` has two numbers for each of the last dimensions.

    >>> padding(example_call(aten.constant_pad_nd, like(3, 4, 6), [0, 0, 1, 2]))
    'a_c->a_c'
    """
    padded = {call.ndim - 1 - at // 2 for at, length in enumerate(call["pad"]) if length}
    term = letters(call.ndim, padded)
    return f"{term}->{term}"


def reducing_whole_dims(call: Call) -> str:
    """The dimensions that the operator reduces must stay whole.

    >>> reducing_whole_dims(example_call(aten.amax, like(3, 4, 6), [1]))
    'a_c->ac'
    """
    dims = named_dims(call.arguments.get("dim"), call.ndim)
    kept = letters(call.ndim, dims)
    return f"{kept}->{kept if len(call.outputs[0].shape) == call.ndim else _without(kept, dims)}"


def summing_split_dims(call: Call) -> str:
    """The dimensions that the operator sums may be split, which leaves a partial sum.

    >>> summing_split_dims(example_call(aten.sum.dim_IntList, like(3, 4, 6), [1], True))
    'abc->a_c'
    """
    return f"{letters(call.ndim)}->{reducing_whole_dims(call).partition('->')[2]}"


def inserting_dim(call: Call) -> str:
    """The result has one more dimension, at ``dim``.

    >>> inserting_dim(example_call(aten.stack, [like(4, 6), like(4, 6)], 1))
    'ac->a_c'
    """
    dims = named_dims(call["dim"], call.ndim + 1)
    return f"{_without(letters(call.ndim + 1), dims)}->{letters(call.ndim + 1, dims)}"


def permuting(call: Call) -> str:
    """The dimensions change places.

    >>> permuting(example_call(aten.permute, like(3, 4, 6), [2, 0, 1]))
    'abc->cab'
    """
    term = letters(call.ndim)
    order = list(call.arguments.get("dims", range(len(term))))
    if "dims" not in call.arguments and term:
        first, second = call.arguments.get("dim0", 0), call.arguments.get("dim1", -1)
        order[first], order[second] = order[second], order[first]
    return f"{term}->{''.join(term[dim] for dim in order)}"


def reshaping(call: Call) -> str:
    """Two dimensions correspond if the dimensions before them have equally many elements.

    >>> reshaping(example_call(aten.view, like(4, 6), [4, 2, 3]))
    'ab->ab_'
    """

    def starts(shape: tuple[int, ...]) -> list[tuple[int, bool]]:
        return [(math.prod(shape[:dim]), size == 1) for dim, size in enumerate(shape)]

    source, result = starts(call.inputs[0].shape), starts(call.outputs[0].shape)
    shared = [] if 0 in call.inputs[0].shape else [start for start in source if start in result]

    def term(own: list[tuple[int, bool]]) -> str:
        return "".join(
            _LETTERS[source.index(start)] if start in shared and own.index(start) == dim else WHOLE
            for dim, start in enumerate(own)
        )

    return f"{term(source)}->{term(result)}"


def product_with_bias(call: Call) -> str:
    """The bias comes first, and broadcasts. Were the sum split, every rank would add the bias.

    >>> product_with_bias(example_call(aten.addmm, like(5), like(4, 6), like(6, 5)))
    'n,m_,_n->mn'
    """
    factors, result = {1: ("m_,_", "m"), 2: ("m_,_n", "mn"), 3: ("bm_,b_n", "bmn")}[
        len(call.outputs[0].shape)
    ]
    return f"{result[len(result) - call.ndim :]},{factors}->{result}"


def linear_layer(call: Call) -> str:
    """Only without a bias may the sum be split.

    >>> linear_layer(example_call(aten.linear, like(3, 4, 6), like(5, 6)))
    '...k,nk->...n'
    """
    return "...k,nk->...n" if call["bias"] is None else "..._,n_,n->...n"


def _convolution_terms(call: Call, has_bias: bool) -> tuple[str, str, str, str]:
    """Return the terms of the input, the weight, the bias and the output."""
    space = WHOLE * (call["weight"].ndim - 2)
    if call["groups"] > 1:
        return f"ng{space}", f"g_{space}", "g", f"ng{space}"
    i = WHOLE if has_bias else "i"  # with split input channels, every rank would add the bias
    return f"n{i}{space}", (f"{i}o" if call["transposed"] else f"o{i}") + space, "o", f"no{space}"


def convolution(call: Call) -> str:
    """The batch may be split, and the groups if there are any, or else either kind of channel.

    >>> geometry = [1], [0], [1], False, [0], 1
    >>> convolution(example_call(aten.convolution, like(3, 4, 6), like(5, 4, 3), None, *geometry))
    'ni_,oi_,o->no_'
    """
    image, weight, bias, result = _convolution_terms(call, call["bias"] is not None)
    return f"{image},{weight},{bias}->{result}"


def convolution_backward(call: Call) -> str:
    """The same terms, for the gradients of the input, the weight and the bias.

    >>> tensors, geometry = [like(3, 5, 4), like(3, 4, 6), like(5, 4, 3)], [[1], [0], [1]]
    >>> rest = False, [0], 1, [True, True, False]
    >>> convolution_backward(
    ...     example_call(aten.convolution_backward, *tensors, None, *geometry, *rest)
    ... )
    'no_,ni_,oi_->ni_,oi_,o'
    """
    image, weight, bias, result = _convolution_terms(call, call["output_mask"][2])
    return f"{result},{image},{weight}->{image},{weight},{bias}"


def layer_norm(call: Call) -> str:
    """The normalized dimensions stay whole. In backward, the weights' gradients are partial.

    >>> layer_norm(example_call(aten.native_layer_norm, like(4, 6), [6], like(6), like(6), 0.1))
    '..._,_->..._'
    """
    weight = WHOLE * len(call["normalized_shape"])
    x = f"...{weight}"
    is_backward = "grad_out" in call.arguments
    return f"{x},{x},{x},{x},{weight}->{x},{weight}" if is_backward else f"{x},{weight}->{x}"


def group_norm(call: Call) -> str:
    """Only the batch may be split.

    >>> sizes = 3, 4, 6, 2
    >>> group_norm(example_call(aten.native_group_norm, like(3, 4, 6), None, None, *sizes, 0.1))
    'n__,_->n__,n_'
    """
    x = "n" + WHOLE * (call.ndim - 1)
    return f"{x},{x},n_,n_,_->{x},_" if "grad_out" in call.arguments else f"{x},_->{x},n_"


def attention(call: Call) -> str:
    """The batch and the heads may be split, in all tensors but seeds and masks that lack them.

    >>> op, x = aten._scaled_dot_product_flash_attention_for_cpu, like(3, 4, 5, 6)
    >>> attention(example_call(op, x, x, x, attn_mask=like(5, 5)))
    'bh__,bh__,bh__,__->bh__,bh_'
    """

    def term(x: Operand) -> str:
        has_heads = len(x.shape) >= (4 if x.slot in ("attn_mask", "attn_bias") else 3)
        return ("bh" * has_heads).ljust(len(x.shape), WHOLE)

    return _term_by_term(call, term)


def embedding_backward(call: Call) -> str:
    """The batch may be split, unless the gradient is scaled by counts over all of it.

    >>> arguments = like(3, 5, 6), ids(3, 5), 4, -1, False
    >>> embedding_backward(example_call(aten.embedding_dense_backward, *arguments))
    '...d,...->_d'
    """
    batch = WHOLE * call["indices"].ndim if call["scale_grad_by_freq"] else "..."
    return f"{batch}d,{batch}->_d"


def negative_log_likelihood(call: Call) -> str:
    """The target's dimensions may be split, and so may the classes.

    >>> arguments = like(4, 6), ids(4), None, SUM, -100
    >>> negative_log_likelihood(example_call(aten.nll_loss_forward, *arguments))
    'aC,a,C->,'
    """
    is_backward = "grad_output" in call.arguments
    # A mean of means would be wrong.
    if call["reduction"] == MEAN and not is_backward:
        return no_split(call)
    target = letters(call["target"].ndim) if call["self"].ndim > 1 else WHOLE * call["target"].ndim
    scores = f"{target[0]}C{target[1:]}" if call["self"].ndim > 1 else "C"
    loss = target if call["reduction"] == NO_REDUCTION and call["self"].ndim > 1 else ""
    operands = f"{scores},{target},C"
    return f"{loss},{operands},->{scores}" if is_backward else f"{operands}->{loss},"


def elementwise_loss(call: Call) -> str:
    """Without a reduction, the loss is pointwise.

    >>> elementwise_loss(example_call(aten.mse_loss, like(4, 6), like(4, 6), NO_REDUCTION))
    '...->...'
    """
    return "...->..." if call["reduction"] == NO_REDUCTION else no_split(call)
