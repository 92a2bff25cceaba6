"""The whole of a sharded weight, whose memory can be given up between forward and backward."""

import torch

from globaltensor._state.state import Cause, Mirror, State
from globaltensor._values.layout import Layout

SHARD = Cause("shard")


class Gathered(Mirror):
    """Autograd keeps views of it. They stay valid, as they share the storage that is emptied."""

    refreshed_for = SHARD

    def __init__(self, source: State, layout: Layout) -> None:
        super().__init__(source, layout, SHARD)
        if not self.piece.untyped_storage().resizable():
            with torch.inference_mode(False):
                self.piece = torch.empty_like(self.piece).copy_(self.piece)

    def release(self) -> None:
        """Gather again at the next read. Every rank must, also one that has to keep the memory."""
        self._writes_seen = -1
        if not self.is_shared and not self.piece.is_meta:
            self.piece.untyped_storage().resize_(0)

    def refresh(self) -> None:
        if (storage := self.piece.untyped_storage()).nbytes() < self.piece.nbytes:
            storage.resize_(self.piece.nbytes)
        super().refresh()
