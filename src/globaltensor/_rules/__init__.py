"""Under which layouts each operator works piece by piece, and which of them a call should use."""
