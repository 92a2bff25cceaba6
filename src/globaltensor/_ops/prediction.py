"""The shapes and dtypes of an operator's results, found by running it on meta tensors."""

import warnings
from collections.abc import Sequence
from typing import Any

from globaltensor._ops.registry import entry_of
from globaltensor._torch_private import Operator, schema
from globaltensor._values.arguments import by_name

UNKNOWN = object()

# These pass workspaces to their backward, whose shapes depend on the device or on its libraries.
_WRONG_SHAPES = (
    *("_embedding_bag", "_embedding_bag_forward_only"),
    *("mkldnn_rnn_layer", "_cudnn_rnn", "miopen_rnn"),
    *("_native_batch_norm_legit", "_batch_norm_with_update"),
)
# On the CPU, their first result has the dtype of the input, and the others that of the weight.
_WRONG_DTYPES = (
    *("native_layer_norm", "native_group_norm"),
    *("native_layer_norm_backward", "native_group_norm_backward"),
)


def predicted(op: Operator, args: Sequence[Any], kwargs: dict[str, Any], device_type: str) -> Any:
    """Return the result in meta tensors, or UNKNOWN if it depends on values or is an error."""
    declared = schema(op)
    # A number may depend on values, but not if the operator has a rule.
    is_told_by_shapes = declared.returns_tensors or entry_of(op).rules
    if not is_told_by_shapes or (device_type != "meta" and declared.name in _WRONG_SHAPES):
        return UNKNOWN
    try:
        with warnings.catch_warnings(action="ignore"):
            result = op(*args, **kwargs)
    except NotImplementedError:  # no meta kernel is needed where there is nothing to predict
        return None if entry_of(op).rules and not declared.returned_arguments else UNKNOWN
    except Exception:
        return UNKNOWN
    if declared.name == "_scaled_dot_product_cudnn_attention" and not args[4]:
        return result[0], None, *result[2:]  # without compute_log_sumexp
    if device_type != "cpu" or declared.name not in _WRONG_DTYPES:
        return result
    arguments = by_name(op, args, kwargs)
    candidates = (arguments.get(name) for name in ("weight", "bias", "input"))
    dtype = next(x.dtype for x in candidates if x is not None)
    dtypes = arguments["input"].dtype, dtype, dtype
    return tuple(x if x is None else x.to(own) for x, own in zip(result, dtypes, strict=True))


def results_on_host(op: Operator, result: Any, device_type: str) -> Sequence[Any]:
    """Return the predicted results that CUDA's kernel leaves on the CPU: a seed and its offset."""
    has_some = (
        device_type == "cuda" and schema(op).name == "_scaled_dot_product_efficient_attention"
    )
    return result[2:] if has_some else ()
