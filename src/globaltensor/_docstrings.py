"""Attaching specification text to an object, and remembering where the text was written."""

import sys
from typing import Any, NamedTuple

from globaltensor._naming import public


class Attachment(NamedTuple):
    target: Any
    text: str
    replaced: str | None
    path: str
    line: int


# Keyed by the target's identity, so that importing a module again replaces its entries.
attachments: dict[int, Attachment] = {}


@public("globaltensor.add_docstr")
def add_docstr(target: Any, text: str) -> None:
    """Make ``text`` the docstring of ``target``, and let the doctest gate find it here."""
    if not isinstance(text, str):
        raise TypeError(f"add_docstr needs the docstring as a str, not {type(text).__name__}.")
    target = getattr(target, "__func__", target)
    replaced = target.__doc__
    assign = type.__setattr__ if isinstance(target, type) else object.__setattr__
    assign(target, "__doc__", text)  # unlike setattr, this also reaches frozen objects
    caller = sys._getframe(1)
    attachments[id(target)] = Attachment(
        target, text, replaced, caller.f_code.co_filename, caller.f_lineno
    )
