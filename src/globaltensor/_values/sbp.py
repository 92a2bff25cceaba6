"""How a tensor is laid out along one axis of a placement."""

import operator
from dataclasses import dataclass
from typing import Any, Self

from globaltensor._naming import public
from globaltensor._values.errors import LayoutError


@public("globaltensor.sbp.sbp")
@dataclass(frozen=True, repr=False, eq=False)  # each value exists once
class Sbp:
    """The type of ``split(dim)``, ``broadcast`` and ``partial_sum``."""

    _name: str
    _dim: int | None = None

    def __call__(self) -> Self:
        # OneFlow accepts `broadcast()` for `broadcast`.
        return self

    def __repr__(self) -> str:
        return f"sbp.{self._name}" + ("" if self._dim is None else f"(dim={self._dim})")

    def __reduce__(self) -> str | tuple[Any, ...]:
        return self._name if self._dim is None else (split, (self._dim,))


broadcast = Sbp("broadcast")
partial_sum = Sbp("partial_sum")
_splits: dict[int, Sbp] = {}


@public("globaltensor.sbp.split")
def split(dim: int | None = None, *, axis: int | None = None) -> Sbp:
    """Return the SBP that cuts a tensor along ``dim`` and gives each rank one piece."""
    if (dim is None) == (axis is None):
        raise TypeError("split takes one dimension: write split(0), split(dim=0) or split(axis=0).")
    given = axis if dim is None else dim
    if given is None or isinstance(given, bool) or not hasattr(given, "__index__"):
        raise TypeError(f"The dimension of a split must be an integer, not {given!r}.")
    if given < 0:
        raise LayoutError(
            f"The dimension of a split cannot be negative, but it is {given}. "
            f"Count from the front: split(x.ndim - {-given})."
        )
    index = operator.index(given)
    return _splits.setdefault(index, Sbp("split", index))


def split_dim(sbp: Sbp) -> int | None:
    """Return the dimension that ``sbp`` cuts, if it is a split."""
    return sbp._dim


def short_name(sbp: Sbp) -> str:
    """Return ``S0``, ``B`` or ``P``."""
    return sbp._name[0].upper() + ("" if sbp._dim is None else str(sbp._dim))
