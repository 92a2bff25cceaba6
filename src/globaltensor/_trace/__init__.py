"""One record of what a rank ran and sent, over which ``record`` and ``strict`` fold."""
