"""``FloatTensor`` and its kin."""

from typing import Any

import torch

from globaltensor._tensor.calls import adopt
from globaltensor._tensor.templates import constructed
from globaltensor._tensor.tensor import GlobalTensor, Tensor

TORCH_TYPE = type(torch.FloatTensor)


class TensorType(str):
    """Makes our tensors, and otherwise stands for torch's type of the same name.

    It is that name, as torch takes a name wherever it takes such a type, and allows no subclass.
    """

    def __call__(self, *args: Any, **options: Any) -> Any:
        made = constructed(GlobalTensor, self._in_torch, self.dtype, args, options)
        return adopt(Tensor, made, [])

    def __instancecheck__(self, instance: Any) -> bool:
        return isinstance(instance, self._in_torch)

    def __getattr__(self, name: str) -> Any:
        if name not in ("dtype", "layout", "is_cuda", "is_sparse", "__name__"):
            raise AttributeError(f"{self} has no attribute {name!r}")
        return getattr(self._in_torch, name)

    def __or__(self, other: Any) -> Any:
        return self._in_torch | getattr(other, "_in_torch", other)

    __ror__ = __or__

    @property
    def _in_torch(self) -> Any:
        return getattr(torch, self.removeprefix("torch."))
