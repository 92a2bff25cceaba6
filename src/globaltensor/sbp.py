"""The three ways to lay a tensor out along one axis of a placement."""

from globaltensor._values.sbp import Sbp as _Sbp
from globaltensor._values.sbp import broadcast, partial_sum, split

__all__ = ["broadcast", "partial_sum", "sbp", "split"]

sbp = _Sbp
