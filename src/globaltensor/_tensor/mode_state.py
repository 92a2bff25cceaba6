"""Which ``global_mode`` the calling rank is in."""

import threading
from dataclasses import dataclass

from globaltensor._naming import public
from globaltensor._values.layout import Layout
from globaltensor._values.placement import Placement
from globaltensor._values.sbp import Sbp


@public("globaltensor.utils.global_view.current_global_mode")
class CurrentMode:
    """The innermost ``global_mode`` around the code that makes this object."""

    def __init__(self) -> None:
        self._layout = innermost.mode.layout

    @property
    def is_enabled(self) -> bool:
        """Whether new tensors are global."""
        return self._layout is not None

    @property
    def placement(self) -> Placement:
        """The placement of new tensors."""
        return self._enabled("placement").placement

    @property
    def sbp(self) -> tuple[Sbp, ...]:
        """The SBP of new tensors."""
        return self._enabled("sbp").sbp

    def _enabled(self, attribute: str) -> Layout:
        if self._layout is None:
            raise RuntimeError(f"No global_mode is enabled, so there is no {attribute}.")
        return self._layout


@dataclass(frozen=True, eq=False)
class Mode:
    # That of new tensors. While there is one, local operands are read as broadcast.
    layout: Layout | None = None
    # Whether it is also that of `Tensor(2, 3)` and of `ones_like(local)`, as in OneFlow's mode.
    covers_local_templates: bool = False


# Unlike the default, this one silences the modes around it.
DISABLED = Mode()


class _Innermost(threading.local):
    mode = Mode()


innermost = _Innermost()
