"""``show``: collects what each rank holds, and returns a picture of it."""

import math
from collections.abc import Callable
from functools import partial

import torch

from globaltensor._boxing.executor import convert, require_data
from globaltensor._naming import public
from globaltensor._state import fingerprints
from globaltensor._state.state import State
from globaltensor._state.wrapper import state_of
from globaltensor._tensor.requests import target_layout
from globaltensor._tensor.tensor import GlobalTensor
from globaltensor._tools.pictures.drawing import Contents, draw
from globaltensor._tools.pictures.exchange import draw_exchange
from globaltensor._tools.pictures.exchange_svg import exchange_as_svg
from globaltensor._tools.pictures.regions_svg import as_svg
from globaltensor._tools.pictures.svg import in_html
from globaltensor._tools.pictures.text import as_text, exchange_as_text
from globaltensor._torch_private import without_torch_function
from globaltensor._values.layout import Layout, SbpArgument
from globaltensor._values.placement import Placement
from globaltensor._world.interface import Intent

_FEW_ELEMENTS = 64
_FEW_RANKS = 8
_MOST_RANKS_WITH_ARROWS = 16
_SUM_IS_KNOWN = "The tensor remembers its sum, so to_global may send less."


@public("globaltensor.inspecting.Picture")
class Picture:
    """Who holds what of one global tensor, as text and as SVG."""

    def __init__(self, text: str, draw_svg: Callable[[str], str]) -> None:
        self._text, self._draw_svg = text, draw_svg

    def to_svg(self) -> str:
        """Return the picture as an SVG document, which also serves inside HTML."""
        return self._draw_svg(self._text)

    def __repr__(self) -> str:
        return self._text

    def _repr_html_(self) -> str:
        return in_html(self.to_svg())

    def _repr_svg_(self) -> str:
        return self.to_svg()


@public("globaltensor.show")
def show(
    x: torch.Tensor,
    *,
    to: SbpArgument | None = None,
    placement: Placement | None = None,
    name: str = "",
    values: bool | None = None,
) -> Picture:
    """Return a picture of which rank holds which piece of a global tensor."""
    if not isinstance(x, GlobalTensor):
        given = "a local tensor" if isinstance(x, torch.Tensor) else f"a {type(x).__name__}"
        raise TypeError(
            f"show draws a global tensor, not {given}. Make one with to_global(placement, sbp)."
        )
    if not isinstance(name, str):
        raise TypeError(f"The name of a picture must be a str, not {type(name).__name__}.")
    state = x._state if x._state.world.is_halted() else state_of(x)
    spec, world_size = state.spec, state.world.size
    try:
        target = target_layout(state, placement, to)
    except (TypeError, ValueError) as error:
        error.add_note("show takes the sbp as to=, and the placement as placement=.")
        raise
    ranks = len({*spec.layout.ranks, *target.ranks})
    converts = to is not None or placement is not None
    if converts and ranks > _MOST_RANKS_WITH_ARROWS:
        raise ValueError(
            f"show draws the messages among at most {_MOST_RANKS_WITH_ARROWS} ranks, not {ranks}. "
            "To count what more ranks send, use record."
        )
    require_data(spec.layout, target, "This conversion")
    obstacle = _why_no_values(state, target)
    if values and obstacle:
        raise ValueError(f"show has no values to draw, as {obstacle}.")
    if values is None:
        values = math.prod(spec.shape) <= _FEW_ELEMENTS and ranks <= _FEW_RANKS and not obstacle
    before, after = _collect(state, target) if values else ({}, {})
    if not converts:
        drawing = draw(name, spec.shape, spec.layout, world_size, before)
        return Picture(as_text(drawing), partial(as_svg, drawing))
    note = _SUM_IS_KNOWN if state.known_total(target) else ""
    exchange = draw_exchange(name, spec, target, world_size, (before, after), note)
    return Picture(exchange_as_text(exchange), partial(exchange_as_svg, exchange))


def _why_no_values(state: State, target: Layout) -> str:
    if "meta" in (state.spec.layout.placement.type, target.placement.type):
        return 'a tensor on a "meta" placement has none. Leave out values=True'
    if state.world.is_dry:
        return "a dry run has no data. Leave out values=True"
    if state.world.is_over:
        return "the other ranks have finished. Call show inside simulate, and return the picture"
    if state.world.is_halted():
        return "this rank is stopped, and the others cannot answer it. Leave out values=True"
    return ""


def _collect(state: State, target: Layout) -> tuple[dict[int, Contents], dict[int, Contents]]:
    """Return what each rank holds, and what it would hold under ``target``.

    This goes past the tensor's state, so that looking is no transfer to record, refuse or remember.
    """
    world, shape, source = state.world, state.spec.shape, state.spec.layout
    target = target.with_type(source.placement.type)
    change = "" if target == source else f" and {target}"
    intent = Intent("show", f"of {list(shape)} under {source}{change}", state.fingerprint())

    def everyones(piece: torch.Tensor) -> dict[int, Contents]:
        return dict(
            enumerate(world.share(intent, Contents(_lines(piece), fingerprints.of_data(piece))))
        )

    with without_torch_function():
        piece = state.read().resolve_conj().resolve_neg()
        before = everyones(piece)
        if target == source:
            return before, before
        return before, everyones(
            convert(world, piece, shape, source, target, "show", state.fingerprint())
        )


def _lines(piece: torch.Tensor) -> tuple[str, ...]:
    """One line for each row, and an empty one between the matrices of a larger tensor."""
    if piece.numel() == 0:
        return ()
    *_, height, length = 1, 1, *piece.shape
    words = [_word(number) for number in piece.reshape(-1).tolist()]
    width, lines = max(map(len, words)), []
    for row, start in enumerate(range(0, len(words), length)):
        if row and row % height == 0:
            lines.append("")
        lines.append(" ".join(word.rjust(width) for word in words[start : start + length]))
    return tuple(lines)


def _word(number: complex) -> str:
    return str(number) if isinstance(number, int) else f"{number + 0:.4g}"  # + 0: no "-0"
