"""``FloatTensor`` and its kin."""

from typing import Any

import torch

from globaltensor._tensor.calls import adopt
from globaltensor._tensor.templates import call_tensor_class
from globaltensor._tensor.tensor import GlobalTensor, Tensor

TORCH_TYPE = type(torch.FloatTensor)


class TensorType(type):
    """Such a class makes our tensors, and otherwise stands for torch's, which has no subclasses."""

    in_torch: Any

    def __call__(cls, *args: Any, **options: Any) -> Any:
        made = call_tensor_class(GlobalTensor, cls.in_torch, cls.in_torch.dtype, args, options)
        return adopt(Tensor, made, [])

    def __instancecheck__(cls, instance: Any) -> bool:
        return isinstance(instance, cls.in_torch)

    def __eq__(cls, other: object) -> bool:
        return cls.in_torch is in_torch(other)

    def __hash__(cls) -> int:
        return hash(cls.in_torch)


def tensor_type(theirs: Any) -> TensorType:
    members = {name: getattr(theirs, name) for name in ("dtype", "layout", "is_cuda", "is_sparse")}
    members |= {"in_torch": theirs, "__module__": "globaltensor", "__qualname__": theirs.__name__}
    # `x.type(cls)` goes by the name with which the class was made.
    return TensorType(f"torch.{theirs.__name__}", (), members)


def in_torch(value: Any) -> Any:
    return value.in_torch if isinstance(value, TensorType) else value
