"""OneFlow's names for ``globaltensor.to_global`` and ``globaltensor.to_local``."""

from globaltensor._nn.containers import to_global, to_local

__all__ = ["to_global", "to_local"]
