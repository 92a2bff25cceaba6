"""OneFlow's spelling of the conversions of containers, and of ``global_mode``."""

from globaltensor._nn.containers import lenient_to_global as to_global
from globaltensor._nn.containers import to_local
from globaltensor._tensor.mode import oneflow_global_mode as global_mode
from globaltensor._tensor.mode_state import CurrentMode as current_global_mode

__all__ = ["current_global_mode", "global_mode", "to_global", "to_local"]
