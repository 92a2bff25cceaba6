"""Immutable descriptions of where a tensor lives. Nothing here communicates."""
