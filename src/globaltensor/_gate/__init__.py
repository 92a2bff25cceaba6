"""The doctest gate: find examples, run them on every rank, and judge each rank's output.

Finding, parsing and running work without pytest, as the Sphinx extension uses them too.
"""
