"""What looks wasteful in a trace, in words."""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator
from typing import NamedTuple

from globaltensor._state.gathered import SHARD
from globaltensor._trace.identities import GRADIENTS, WEIGHT
from globaltensor._trace.nodes import Node, Op, Transfer, change_text, type_text, what_ran


class _Finding(NamedTuple):
    # Findings of one kind from one line make one warning.
    kind: str
    line: str
    what: str
    way_out: str
    bytes: int


def warnings(nodes: list[Node], recording: list[Node]) -> list[str]:
    """``nodes`` may be a part of ``recording``, and repeat a transfer from outside that part."""
    firsts: dict[Hashable, Transfer] = {}
    for transfer in _transfers(recording):
        if (
            transfer._delivery and transfer.cause != SHARD.name
        ):  # which gathers twice to save memory
            firsts.setdefault(transfer._delivery, transfer)
    groups = defaultdict(list)
    for finding in _findings(nodes, firsts):
        groups[finding.kind, finding.line].append(finding)
    ordered = sorted(groups.values(), key=lambda group: -sum(each.bytes for each in group))
    return [_in_words(group) for group in ordered]


def _findings(nodes: list[Node], firsts: dict[Hashable, Transfer]) -> Iterator[_Finding]:
    """Blame each transfer at most once."""
    for node in nodes:
        entry = node.entry
        if isinstance(entry, Transfer):
            if entry.role == WEIGHT and not entry.explicit:
                yield _moved_weight(entry)
            elif entry.cause != SHARD.name and firsts.get(entry._delivery, entry) is not entry:
                yield _repeat(entry, firsts[entry._delivery])
        elif entry and entry.fallback and (sent := _transfers(node.parts)):
            yield _fallback(entry, sent)
        else:
            yield from _findings(node.parts, firsts)


def _fallback(op: Op, sent: list[Transfer]) -> _Finding:
    what = f"{_doer(op.name, op)} fell back to whole tensors, with the {_move(sent[0])}"
    way_out = "Give the operator a rule with register_rule, or ask for the move with to_global."
    return _Finding(f"fallback of {op.name}", op.line, what, way_out, sum(x.bytes for x in sent))


def _moved_weight(transfer: Transfer) -> _Finding:
    what = f"{_doer(transfer.cause, transfer)} made an implicit {_move(transfer)}"
    way_out = "Keep the weight in the layout that it is used in, or use shard or to_global."
    return _Finding("weight", transfer.line, what, way_out, transfer.bytes)


def _repeat(transfer: Transfer, first: Transfer) -> _Finding:
    what = (
        f"{_doer(transfer.cause, transfer)} repeated the {_move(transfer)} "
        f"that {_doer(first.cause, first)} made at {first.line}"
    )
    if transfer.role not in GRADIENTS or transfer.phase == "forward":
        way_out = "Convert it once with to_global, and use that result in both places."
    elif transfer.explicit:
        way_out = "Combine the values that share this gradient before forward converts them."
    else:
        way_out = "Convert it once, with to_global(grad_sbp=...) on the forward result."
    return _Finding("repeat", transfer.line, what, way_out, transfer.bytes)


def _in_words(group: list[_Finding]) -> str:
    largest, total = max(group, key=lambda each: each.bytes), sum(each.bytes for each in group)
    count = f" in {len(group)} such cases on this line" if len(group) > 1 else ""
    return f"{largest.line}: {largest.what}: {total:,} bytes{count}. {largest.way_out}"


def _doer(name: str, step: Op | Transfer) -> str:
    place = " of ".join(filter(None, ["backward" * (step.phase == "backward"), step.module]))
    return f"{name} in {place}" if place else name


def _move(transfer: Transfer) -> str:
    tensor = transfer.source.name or f"{transfer.role} {type_text(transfer.source)}"
    return f"{transfer.kind} of {tensor} ({change_text(transfer)})"


def _transfers(nodes: Iterable[Node]) -> list[Transfer]:
    return [step for step in what_ran(nodes) if isinstance(step, Transfer)]
