"""What was sent and why: ``record`` and ``strict``."""

from globaltensor._tools.recording.recorder import record
from globaltensor._tools.recording.refusing import strict

__all__ = ["record", "strict"]
