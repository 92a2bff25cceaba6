"""Operators whose arguments speak of the whole tensor, restated for one piece."""

from typing import Any

import torch

from globaltensor._rules.call import Call
from globaltensor._rules.rule import Kernel, Pieces
from globaltensor._torch_private import Operator
from globaltensor._values.box import Box, whole


def with_piece_shape(position: int) -> Kernel:
    """The argument at ``position`` is the shape of the result."""

    def kernel(pieces: Pieces, op: Operator, *args: Any, **kwargs: Any) -> Any:
        return op(*args[:position], pieces.output_shapes[0], *args[position + 1 :], **kwargs)

    return kernel


def with_piece_batch_size(position: int) -> Kernel:
    """The argument at ``position`` is the size of the batch. The operands must be contiguous."""

    def kernel(pieces: Pieces, op: Operator, *args: Any) -> Any:
        tensors = [x if x is None else x.contiguous() for x in args[:position]]
        return op(*tensors, len(args[0]), *args[position + 1 :])

    return kernel


def view_piece(pieces: Pieces, op: Operator, piece: torch.Tensor, *_: Any) -> torch.Tensor:
    # `squeeze` itself would also drop a dimension of which this rank happens to hold one index.
    return piece.view(pieces.output_shapes[0])


def look_up_own_rows(
    pieces: Pieces, op: Operator, table: torch.Tensor, indices: torch.Tensor, *rest: Any
) -> Any:
    """Look up the rows that this rank holds, and give zeros for the others."""
    rows, vocabulary = pieces.input_boxes[0][0], pieces.input_shapes[0][0]
    if len(rows) == vocabulary:
        return op(table, indices, *rest)
    if not indices.is_meta and ((indices < 0) | (indices >= vocabulary)).any():
        raise IndexError(f"index out of range: the embedding has {vocabulary} rows")
    elsewhere = (indices < rows.start) | (indices >= rows.stop)
    found = op(table, (indices - rows.start).masked_fill_(elsewhere, 0))
    return found.masked_fill_(elsewhere.unsqueeze(-1), 0)


def window_of_select(call: Call) -> tuple[Box, Kernel]:
    index = range(call["self"].shape[call["dim"]])[call["index"]]
    return _window(call, range(index, index + 1), 0)


def window_of_slice(call: Call) -> tuple[Box, Kernel]:
    taken = range(call["self"].shape[call["dim"]])[call["start"] : call["end"] : call["step"]]
    return _window(call, range(taken.start, max(taken.start, taken.stop)), 0, None, call["step"])


def _window(call: Call, part: range, *position_in_part: int | None) -> tuple[Box, Kernel]:
    dim, box = call["dim"], list(whole(call.inputs[0].shape))
    box[dim] = part
    return tuple(box), lambda pieces, op, piece, *_: op(piece, dim, *position_in_part)
