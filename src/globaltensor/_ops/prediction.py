"""The shapes and dtypes of an operator's results, found by running it on meta tensors."""

import warnings
from collections.abc import Sequence
from typing import Any

from globaltensor._torch_private import Operator, schema
from globaltensor._values.arguments import by_name

UNKNOWN = object()

# The meta kernels of these disagree with the CPU ones.
_WRONG_SHAPES = (
    *("_embedding_bag", "_embedding_bag_forward_only", "mkldnn_rnn_layer"),
    *("_native_batch_norm_legit", "_batch_norm_with_update"),
)
# On the CPU, their first result has the dtype of the input, and the others that of the weight.
_WRONG_DTYPES = (
    *("native_layer_norm", "native_group_norm"),
    *("native_layer_norm_backward", "native_group_norm_backward"),
)


def predicted(op: Operator, args: Sequence[Any], kwargs: dict[str, Any], device_type: str) -> Any:
    """Return the result in meta tensors, or UNKNOWN if it depends on values or is an error."""
    declared, on_cpu = schema(op), device_type == "cpu"
    if not declared.returns_tensors or (on_cpu and declared.name in _WRONG_SHAPES):
        return UNKNOWN
    try:
        with warnings.catch_warnings(action="ignore"):
            result = op(*args, **kwargs)
    except Exception:
        return UNKNOWN
    if not on_cpu or declared.name not in _WRONG_DTYPES:
        return result
    arguments = by_name(op, args, kwargs)
    candidates = (arguments.get(name) for name in ("weight", "bias", "input"))
    dtype = next(x.dtype for x in candidates if x is not None)
    dtypes = arguments["input"].dtype, dtype, dtype
    return tuple(x if x is None else x.to(own) for x, own in zip(result, dtypes, strict=True))
