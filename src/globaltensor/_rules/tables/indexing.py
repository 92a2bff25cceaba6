"""Reads and writes at the places that tensors of indices name.

The indexed dimension may be split, if every rank has all the indices. A rank then serves those that
fall in its piece: what it writes stays there, and what it reads is a term of a partial sum.
"""

import math
from collections.abc import Callable
from typing import Any

import torch

from globaltensor._rules.call import Call, example_call, ids, like  # noqa: F401 (examples)
from globaltensor._rules.equations import letters, no_split, resized_dims
from globaltensor._rules.notation import WHOLE, Signature
from globaltensor._rules.rule import Pieces, Rule, Target
from globaltensor._torch_private import Operator, schema
from globaltensor._values.sbp import broadcast, partial_sum, split_dim

aten = torch.ops.aten
# The letter of the dimension along which the indices are listed.
_LISTED = "Z"


def _replaced(term: str, dim: int, letter: str) -> str:
    return term[:dim] + letter + term[dim:][1:]


def item_by_item(call: Call) -> str:
    """The index has an entry for each item that is read or written.

    >>> item_by_item(example_call(aten.gather, like(4, 6), 1, ids(4, 2)))
    'ab,aZ->aZ'
    """
    if not all(x.shape for x in call.inputs):  # a scalar may stand for a vector
        return no_split(call)
    dim, index = call["dim"] % call.ndim, call["index"]
    term = letters(call.ndim, resized_dims(call) - {dim})
    lines_up = all(x.shape[dim] == index.shape[dim] for x in call.inputs[1:])
    listed = _replaced(term, dim, _LISTED if lines_up else WHOLE)
    return f"{term},{listed}->{listed if schema(call.op).name == 'gather' else term}"


def slice_by_slice(call: Call) -> str:
    """The index has an entry for each slice across ``dim``.

    >>> slice_by_slice(example_call(aten.index_copy, like(4, 6), 1, ids(3), like(4, 3)))
    'ab,Z,aZ->ab'
    """
    if not call.ndim:
        return no_split(call)
    term, letter = letters(call.ndim), _LISTED * call["index"].ndim
    listed = _replaced(term, call["dim"] % call.ndim, letter or WHOLE)
    if schema(call.op).name == "index_select":
        return f"{term},{letter}->{listed}"
    return f"{term},{letter},{listed * ('source' in call.arguments)}->{term}"


def advanced_indexing(call: Call) -> str:
    """The indices' dimensions replace the indexed ones, or come first if those lie apart.

    >>> advanced_indexing(example_call(aten.index.Tensor, like(3, 4, 6), [None, ids(2, 5)]))
    'abc,...->a...c'
    """
    indices = {dim: index for dim, index in enumerate(call["indices"]) if index is not None}
    term = letters(call.ndim)
    kept = [letter for dim, letter in enumerate(term) if dim not in indices]
    start = min(indices) if max(indices) - min(indices) < len(indices) else 0
    picked = [*kept[:start], *"." * max(x.ndim for x in indices.values()), *kept[start:]]

    def spelled(ndim: int) -> str:
        """A tensor that broadcasts has the last of those dimensions."""
        before, dot, after = "".join([WHOLE] * ndim + picked)[len(picked) :].partition(".")
        return before + dot * 3 + after.lstrip(".")

    if "values" in call.arguments:
        return f"{term},...,{spelled(call['values'].ndim)}->{term}"
    return f"{term},...->{spelled(len(picked))}"


def at_own_indices(pieces: Pieces, op: Operator, piece: torch.Tensor, *args: Any, **kw: Any) -> Any:
    """Give the piece a spare slice of zeros, and send there the indices that other ranks hold."""
    name, box, shape = schema(op).name, pieces.input_boxes[0], pieces.input_shapes[0]
    is_list = isinstance(args[0], list)
    indices = dict(enumerate(args[0])) if is_list else {args[0] % max(piece.ndim, 1): args[1]}
    cut = [dim for dim, part in enumerate(box) if len(part) < shape[dim]]
    if not (cut := [dim for dim in cut if indices.get(dim) is not None]):
        return op(piece, *args, **kw)
    for dim in cut:
        index, held, size = indices[dim], box[dim], shape[dim]
        lowest = -size if is_list or "fill" in name else 0
        if len(strays := index[(index < lowest) | (index >= size)]):
            error = IndexError if "index" in name else RuntimeError
            raise error(f"index {strays[0]} is out of bounds for dimension {dim} with size {size}")
        own = index % size - held.start
        indices[dim] = own.where((own >= 0) & (own < len(held)), len(held))
    # Adding -0.0 changes no number, not even the sign of a zero.
    padded = piece.new_full([size + (dim in cut) for dim, size in enumerate(piece.shape)], -0.0)
    real = tuple(map(slice, piece.shape))
    padded[real] = piece
    args = ([*indices.values()], *args[1:]) if is_list else (args[0], *indices.values(), *args[2:])
    result = op(padded, *args, **kw)
    if result is padded:
        return piece.copy_(padded[real])
    return result if name in _READS else result[real].contiguous()


class _Indexing(Rule):
    serves_empty_pieces = True

    def __init__(self, op: Target, equation: Callable[[Call], str], linear: str, *examples: Any):
        super().__init__(op, equation, linear=linear, kernel=at_own_indices, examples=examples)

    def covers(self, call: Call) -> bool:
        """What a mask selects depends on its values."""
        dtypes = {x.dtype for x in call.inputs if x.slot in ("index", "indices")}
        return bool(dtypes) and dtypes <= {torch.int32, torch.int64} and super().covers(call)


class Read(_Indexing):
    def signatures(self, call: Call) -> list[Signature]:
        """Summing a result costs twice its size, and gathering the operand once its own."""
        given, read = (math.prod(x[0].shape) for x in (call.inputs, call.outputs))

        def saves(signature: Signature) -> bool:
            if signature.inputs[0] == partial_sum:
                return read <= given or call.op is not aten.index.Tensor
            return signature.outputs[0] != partial_sum or 2 * read <= given

        return list(filter(saves, super().signatures(call)))


class Write(_Indexing):
    def signatures(self, call: Call) -> list[Signature]:
        """With split indices, each rank may add its items to a term, if those are the smaller."""
        target, *_, items = (math.prod(x.shape) for x in call.inputs)
        adds = "add" in schema(call.op).name or call.arguments.get("accumulate")
        found = []
        for signature in super().signatures(call):
            if (signature.inputs[0], signature.outputs[0]) != (broadcast, partial_sum):
                found.append(signature)
            elif adds and target <= items and split_dim(signature.inputs[-1]) is not None:
                found.append(signature._replace(inputs=(partial_sum, *signature.inputs[1:])))
        return found


_READS = "gather", "index_select", "index"
X, CUBE = like(4, 6), like(4, 4, 6)
ITEMS = [(X, 1, ids(4, 1), like(4, 1)), (X, 0, ids(1, 6), like(1, 6))]
SLICES = [(X, 1, ids(1), like(4, 1)), (CUBE, -2, ids(), like(4, 1, 6))]
PUTS = [
    (CUBE, [None, ids(1)], like(4, 1, 6)),
    (CUBE, [ids(2, 1), None, ids(3)], like(2, 3, 4), True),
    (X, [ids(2, 3)], like(2, 3, 6), True),
]

RULES = [
    Read(
        aten.gather,
        item_by_item,
        "self",
        *((X, 1, ids(4, 3)), (X, 0, ids(4, 6)), (X, 1, ids(3, 3)), (like(6), 0, ids())),
    ),
    Read(
        aten.index_select, slice_by_slice, "self", (X, 1, ids(3)), (CUBE, -2, ids(4)), (X, 0, ids())
    ),
    Read(
        aten.index.Tensor,
        advanced_indexing,
        "self",
        *((CUBE, [None, ids(2)]), (CUBE, [ids(2, 1), None, ids(3)]), (X, [ids(), ids(2, 5)])),
    ),
    Write(aten.scatter.src, item_by_item, "self+src", *ITEMS),
    Write(aten.scatter.value, item_by_item, "", (X, 1, ids(4, 2), 3)),
    Write(aten.scatter_add, item_by_item, "self+src", (X, 1, ids(4, 7), like(4, 7)), *ITEMS),
    Write(aten.scatter_reduce.two, item_by_item, "", (X, 1, ids(4, 3), like(4, 3), "mean")),
    Write(aten.index_copy, slice_by_slice, "self+source", *SLICES),
    Write(aten.index_add, slice_by_slice, "self+source", (X, 1, ids(7), like(4, 7)), *SLICES),
    Write(aten.index_fill, slice_by_slice, "", (X, 1, ids(2), 3), (X, 0, ids(2), like())),
    Write(aten.index_put.default, advanced_indexing, "self+values", *PUTS),
    Write(aten._index_put_impl.default, advanced_indexing, "self+values", *PUTS),
]
