"""The types of what ``record`` and ``show`` return, for annotations and ``isinstance``."""

from globaltensor._tools.pictures.picture import Picture
from globaltensor._tools.recording.graph import Graph
from globaltensor._trace.nodes import Op, Transfer, Value

__all__ = ["Graph", "Op", "Picture", "Transfer", "Value"]
