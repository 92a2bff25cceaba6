"""One line on the terminal that tells how far a long run on shapes alone has come."""

import shutil
import sys
from time import monotonic

from globaltensor._tools.escaping import printable
from globaltensor._world.interface import World

_QUIET_FOR_S = 2.0
_REDRAW_EVERY_S = 0.2
# After a pause as long as this, the next operator begins a new run.
_PAUSE_S = 5.0


class Progress:
    """Simulated ranks share one, as a run is long even if each rank's turn is short."""

    def __init__(self) -> None:
        self._began = self._looked = -_PAUSE_S
        self._width = 0

    def update(self, world: World, steps: int, phase: str, module: str) -> None:
        now = monotonic()
        if now - self._looked < _REDRAW_EVERY_S:
            return
        if now - self._looked >= _PAUSE_S:
            self._began = now
        self._looked = now
        if now - self._began >= _QUIET_FOR_S and sys.stderr is not None and sys.stderr.isatty():
            where = f"rank {world.rank} of {world.size}, step {steps:,}"
            self._draw(f"{now - self._began:.0f} s: {where}, {phase} {printable(module)}")

    def erase(self) -> None:
        if self._width:
            self._draw("")

    def _draw(self, text: str) -> None:
        text = text[: shutil.get_terminal_size().columns - 1]
        # A simulated rank's own stream would put a label before the line, and leave it there.
        print(text.ljust(self._width), end="\r", file=sys.__stderr__, flush=True)
        self._width = len(text)


progress = Progress()
