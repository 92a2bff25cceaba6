"""Users' text, made fit for one line of a table or a picture."""


def printable(text: str) -> str:
    """Spell out line breaks and control characters, which XML forbids and terminals obey."""
    return "".join(char if char.isprintable() else repr(char)[1:-1] for char in text)
