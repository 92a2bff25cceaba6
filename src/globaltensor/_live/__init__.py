"""Statements on ranks that keep their variables.

The prompt, the notebook, the doctest gate and the pictures all work so: a *task* runs on each of
some :class:`~.ranks.Ranks`, and gives statements to that rank's :class:`~.interpreter.Interpreter`.
What they do is told to an :class:`~.audience.Audience` in the calling process.
"""
