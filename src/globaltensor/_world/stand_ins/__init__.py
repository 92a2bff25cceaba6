"""What takes the place of parts of Python and torch while ranks share one process."""
