"""A grouped product with split experts, arranged so that backward sends nothing of their size.

The product that gives their gradient does not see the experts. From split tokens or a partial
gradient it would make a partial sum as large as all of them.
"""

from typing import Any

from globaltensor._state.state import Cause
from globaltensor._state.wrapper import Wrapper
from globaltensor._tensor.conversions import relayout
from globaltensor._torch_private import grouped_mm
from globaltensor._values.layout import Layout
from globaltensor._values.sbp import broadcast, split

_CAUSE = Cause("grouped_mm", is_operator=True)


def with_split_experts(tokens: Any = None, experts: Any = None, *args: Any, **options: Any) -> Any:
    if not (isinstance(tokens, Wrapper) and isinstance(experts, Wrapper)):
        return NotImplemented
    held, of_experts = tokens._state.spec.layout, experts._state.spec.layout
    # A conversion gives contiguous strides, and torch's own decide whether it takes a factor.
    if (
        (tokens.ndim, experts.ndim) != (2, 3)
        or of_experts.parts(0) == 1
        or not tokens.is_contiguous()
    ):
        return NotImplemented
    pairs = zip(held.sbp, of_experts.sbp, strict=True)
    wanted = Layout(held.placement, tuple(broadcast if x == split(0) else own for own, x in pairs))
    result: Any = grouped_mm(relayout(tokens, wanted, _CAUSE), experts, *args, **options)
    if not result.is_contiguous():
        return result
    layout = result._state.spec.layout
    return relayout(result, layout, _CAUSE, grad_layout=layout.inherited_by(2))
