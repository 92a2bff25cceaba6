"""Which examples run together: those between two markers, in one of Sphinx's groups."""

from collections.abc import Iterable, Iterator
from dataclasses import replace

from globaltensor._gate.examples import Example, Transcript
from globaltensor._gate.parsing import Entry, Marker, Output, Text, scan


def parse(text: Text, path: str) -> list[Transcript]:
    """Return the transcripts in ``text``, in the order of their first examples."""
    found = scan(text, path)
    entries = [each for each in found if isinstance(each, Entry)]
    # A text with prompts alone is one script, whatever its groups are.
    has_groups = any(each.example.kind != "prompt" for each in entries)
    names = {name: None for each in entries for name in each.groups if name != "*"}
    if has_groups and len(names) > 1:
        found = list(map(_unless_shared, found))
    transcripts = []
    for name in names if has_groups and names else ["*"]:
        own = [
            x for x in found if isinstance(x, Marker) or name == "*" or {name, "*"} & {*x.groups}
        ]
        transcripts += _cut_at_markers(list(_with_outputs(own)), path)
    return sorted(transcripts, key=lambda each: each.checked[0].line)


def _unless_shared(each: Marker | Entry | Output) -> Marker | Entry | Output:
    """Output that is accepted for one group could be wrong for another, so it gets no slot."""
    if isinstance(each, Marker) or (len(each.groups) == 1 and each.groups != ("*",)):
        return each
    return each._replace(example=each.example._replace(slot=None))


def _with_outputs(found: Iterable[Marker | Entry | Output]) -> Iterator[Marker | Example]:
    """A ``testcode`` block is checked against the last ``testoutput`` that is not skipped."""
    outputs: list[Example] = []
    paired: list[Marker | Example] = []
    for each in reversed(list(found)):
        if isinstance(each, Output):
            outputs.append(each.example)
        elif isinstance(each, Marker):
            paired.append(each)
        elif each.example.kind in ("testsetup", "testcleanup"):
            paired.append(each.example)
        else:
            paired += _variants(each.example, outputs if each.example.kind == "testcode" else [])
            outputs = []
    return reversed(paired)


def _variants(code: Example, outputs: list[Example]) -> Iterator[Example]:
    """On each rank, the conditions let one of these run at most."""
    for output in outputs:
        yield code._replace(
            expected=output.expected,
            flags_on=code.flags_on | output.flags_on,
            flags_off=output.flags_off,
            skip_if=code.skip_if + output.skip_if,
            slot=output.slot,
        )
        if not output.skip_if:
            return
        code = code._replace(only_if=code.only_if + output.skip_if)
    yield code


def _cut_at_markers(found: list[Marker | Example], path: str) -> list[Transcript]:
    transcripts = [Transcript(path)]
    around: dict[str, list[Example]] = {"testsetup": [], "testcleanup": []}
    for each in found:
        if isinstance(each, Example):
            around.get(each.kind, transcripts[-1].examples).append(each)
            continue
        if transcripts[-1].examples:
            transcripts.append(Transcript(path))
        setattr(transcripts[-1], "ranks" if isinstance(each.value, int) else "backend", each.value)
    return [
        replace(each, examples=around["testsetup"] + each.examples + around["testcleanup"])
        for each in transcripts
        if each.examples
    ]
