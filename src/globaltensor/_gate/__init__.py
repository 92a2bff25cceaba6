"""The doctest gate: find examples, run them on every rank, and judge each rank's output.

Only ``plugin`` knows about pytest.
"""
