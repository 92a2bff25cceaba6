"""What each rank does when: as text, as SVG and as a Chrome trace."""

import json
from collections.abc import Sequence
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np

from globaltensor._naming import public
from globaltensor._tools.costing.clocks import seconds_on, ticking
from globaltensor._tools.costing.likeness import like_rows
from globaltensor._tools.costing.prices import Price, distinct
from globaltensor._tools.costing.units import in_seconds
from globaltensor._tools.pictures import svg
from globaltensor._trace.work import Work
from globaltensor._world.errors import name_ranks

# What a rank may be doing, with its sign in text and its colour.
_LOOKS = {
    "forward": ("F", "#56b4e9"),
    "backward": ("B", "#009e73"),
    "optimizer": ("O", "#cc79a7"),
    "transfer": ("~", "#e69f00"),
    "waiting": (".", "none"),
}
_COLUMNS, _LONGEST_LABEL = 64, 24
# In pixels. The lanes narrow to fit the page, and all words still fit at the least width.
_WIDEST, _NARROWEST, _LANE, _KEY = 640, 320, 20, 104


class _Span(NamedTuple):
    start: float
    stop: float
    activity: str
    work: Work


@public("globaltensor.inspecting.Timeline")
class Timeline:
    """A lane for each group of ranks that do the same at the same time."""

    def __init__(self, works: Sequence[Work], prices: Sequence[Price], world_size: int) -> None:
        firsts, classes = like_rows(_signatures(prices, world_size))
        self._lanes: list[list[_Span]] = [[] for _ in firsts]
        members = np.split(np.argsort(classes, kind="stable"), np.bincount(classes).cumsum()[:-1])
        self._labels = [name_ranks(ranks.tolist()) for ranks in members]
        taking_part = {
            id(price): [
                x for x in enumerate(seconds_on(price, firsts.tolist(), world_size)) if x[1]
            ]
            for price, _ in distinct(prices)
        }
        clocks = np.zeros(world_size)
        for work, price, _ in zip(works, prices, ticking(prices, clocks), strict=True):
            activity = "transfer" if price.is_transfer else work.phase
            for lane, seconds in taking_part[id(price)]:
                stop = float(clocks[firsts[lane]])
                self._lanes[lane].append(_Span(max(stop - seconds, 0), stop, activity, work))
        self._seconds = float(clocks.max())

    def to_svg(self) -> str:
        """Return the picture as an SVG document, which also serves inside HTML."""
        parts, y = [], 0
        for label, lane in zip(self._short_labels(), self._lanes, strict=True):
            parts += svg.paragraph([label], y)
            parts += _lane(self._sampled(lane, _WIDEST), y + svg.LINE)
            y += svg.LINE + _LANE + 2
        parts += svg.paragraph(["0"], y)
        parts.append(svg.text(in_seconds(self._seconds), "100%", y + svg.LINE / 2, "end"))
        for at, activity in enumerate(_LOOKS):
            row, column = divmod(at, _NARROWEST // _KEY)
            top = y + svg.LINE + svg.PAD + row * (_LANE + 2)
            parts += _key(activity, column * _KEY + 1, top)
        title = "What each rank does when"
        return svg.document(_WIDEST, top + _LANE + 2, title, repr(self), parts, zooms=False)

    def to_chrome_trace(self) -> str:
        """Return every operator and transfer as JSON, which Perfetto opens."""
        events: list[dict[str, Any]] = []
        for at, (label, lane) in enumerate(zip(self._labels, self._lanes, strict=True)):
            place = {"pid": 0, "tid": at}
            events.append({"ph": "M", "name": "thread_name", **place, "args": {"name": label}})
            # In whole nanoseconds, as a viewer drops events that overlap by a rounding error.
            for *ends, activity, work in lane:
                start, stop = (round(seconds * 1e9) for seconds in ends)
                timing = {"ts": start / 1e3, "dur": (stop - start) / 1e3}
                about = {"name": work.name, "cat": activity, "args": {"module": work.module}}
                events.append({"ph": "X", **place, **timing, **about})
        return json.dumps({"traceEvents": events})

    def __repr__(self) -> str:
        labels = self._short_labels()
        width = max(map(len, labels))
        lines = [
            f"{label:{width}} |{''.join(_LOOKS[x][0] for x in self._sampled(lane, _COLUMNS))}|"
            for label, lane in zip(labels, self._lanes, strict=True)
        ]
        scale = f"{'':{width}} 0{in_seconds(self._seconds):>{_COLUMNS + 1}}"
        legend = "  ".join(f"{sign} {activity}" for activity, (sign, _) in _LOOKS.items())
        return "\n".join([*lines, scale, legend])

    def _repr_html_(self) -> str:
        return svg.in_html(self.to_svg())

    def _repr_svg_(self) -> str:
        return self.to_svg()

    def _short_labels(self) -> list[str]:
        return [
            label
            if len(label) <= _LONGEST_LABEL
            else f"{label[:_LONGEST_LABEL].rpartition(' ')[0]} ..."
            for label in self._labels
        ]

    def _sampled(self, lane: list[_Span], count: int) -> list[str]:
        """Return what the lane does in the middle of each of so many equal times.

        An activity then gets its share of the picture, also if it is never the longest.
        """
        middles = (np.arange(count) + 0.5) * self._seconds / count
        found = np.searchsorted([span.stop for span in lane], middles, side="right")
        return [
            lane[at].activity if at < len(lane) and lane[at].start <= middle else "waiting"
            for at, middle in zip(found, middles, strict=True)
        ]


def _signatures(prices: Sequence[Price], world_size: int) -> Any:
    """Return a row for each rank that is equal for those whose lanes are."""
    clocks, digests = np.zeros(world_size), np.zeros(world_size)
    for number, (price, _) in enumerate(zip(prices, ticking(prices, clocks), strict=True), start=1):
        digests[price.ranks] += number * clocks[price.ranks] * (price.seconds > 0)
    return np.column_stack([clocks, digests])


def _lane(samples: list[str], y: float) -> list[str]:
    parts, start = [], 0
    for activity, run in groupby(samples):
        width = len(list(run))
        parts.append(svg.rectangle(_share(start), y, _share(width), _LANE, _fill(activity)))
        if activity != "waiting" and width * _NARROWEST / _WIDEST > svg.span("F"):
            parts.append(svg.text(_LOOKS[activity][0], _share(start + width / 2), y + _LANE / 2))
        start += width
    return [*parts, svg.rectangle(0, y, "100%", _LANE, svg.FRAME)]


def _key(activity: str, x: float, y: float) -> list[str]:
    return [
        svg.rectangle(x, y, _LANE, _LANE, _fill(activity)),
        svg.rectangle(x, y, _LANE, _LANE, svg.FRAME),
        svg.text(_LOOKS[activity][0].strip("."), x + _LANE / 2, y + _LANE / 2),
        svg.text(activity, x + _LANE + svg.PAD, y + _LANE / 2, "start"),
    ]


def _fill(activity: str) -> str:
    return f'fill="{_LOOKS[activity][1]}" fill-opacity="0.55"'


def _share(samples: float) -> str:
    return f"{samples / _WIDEST:.2%}"
