"""Pairs each rank's calls with those of the others, and runs them once all are there.

As on a cluster, starting a call does not wait, and the calls of a group match in the order in which
each rank starts them. What would hang there, or corrupt data, is an error on each rank involved.
Data moves as late as it can, so a program that does not wait for a call never gets away with it.
"""

from collections import deque
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch

from globaltensor._torch_private import without_torch_function
from globaltensor._world.baton import Awaited, Rank
from globaltensor._world.errors import (
    Waiting,
    describe,
    name_ranks,
    out_of_step,
    per_rank,
    type_name,
)
from globaltensor._world.interface import Intent
from globaltensor._world.torch_distributed.arguments import unusual_strides
from globaltensor._world.torch_distributed.routes import carry_out, routes


@dataclass(eq=False)
class Call(Awaited):
    """One rank's part of a collective, or one end of a send."""

    rank: Rank = field(kw_only=True)
    kind: str = field(kw_only=True)
    intent: Intent = field(kw_only=True)
    line: str = field(kw_only=True)
    inputs: Sequence[torch.Tensor] = ()
    outputs: Sequence[torch.Tensor] = ()
    operation: Any = None
    # The root of a collective, or the other end of a send, by its place in the group.
    peer: int | None = None
    # Each is told how many bytes the call has sent.
    counters: Sequence[Callable[[int], None]] = ()
    is_async: bool = True
    inputs_at_start: Sequence[torch.Tensor] = ()
    # NCCL runs a group's calls in order, and keeps a send going by itself. gloo does neither.
    is_nccl: bool = False
    is_dropped: bool = False

    def terms(self) -> Hashable:
        # A backend works on memory, so a tensor that is written in place must lie in it alike.
        is_in_place = self.kind in ("all-reduce", "reduce", "broadcast")
        strides = is_in_place and unusual_strides((*self.inputs, *self.outputs)[0])
        return self.kind, self.peer, self.operation and self.operation.op, strides

    def wait(self) -> None:
        try:
            self.rank.wait(self, self.intent, self.line)
        finally:
            _unheard(self.rank).pop(self, None)


def start_collective(group: Hashable, size: int, place: int, call: Call) -> None:
    simulation = call.rank.simulation
    _begin(call)
    queues: dict[int, deque[Call]] = simulation.unmatched.setdefault(group, {})
    queues.setdefault(place, deque()).append(call)
    if len(queues) == size:
        simulation.postpone(partial(_complete, [queues[at].popleft() for at in range(size)]))
        simulation.unmatched[group] = {at: queue for at, queue in queues.items() if queue}


def start_send_or_receive(channel: Hashable, sender: int | None, call: Call) -> None:
    """``channel`` names the group, the receiver and the tag. A receive may take any sender."""
    simulation = call.rank.simulation
    _begin(call)
    waiting: list[tuple[int | None, Call]] = simulation.unmatched.setdefault(channel, [])
    for at, (other_sender, other) in enumerate(waiting):
        if other.kind != call.kind and (sender == other_sender or None in (sender, other_sender)):
            del waiting[at]
            send, receive = (call, other) if call.kind == "send" else (other, call)
            receive.peer = other_sender if sender is None else sender
            simulation.postpone(partial(_complete, [send, receive]))
            return
    waiting.append((sender, call))


def finish_calls(rank: Rank) -> None:
    """Wait for the calls that a rank has started and left, so that a mismatch is not lost."""
    rank.simulation.catch_up()
    while unheard := _unheard(rank):
        next(iter(unheard)).wait()


def _unheard(rank: Rank) -> dict[Call, None]:
    """Return the rank's calls that may fail or have failed, and for which it has not waited."""
    return rank.simulation.unmatched.setdefault(rank, {})  # type: ignore[no-any-return]


def _begin(call: Call) -> None:
    unheard = _unheard(call.rank)
    with without_torch_function():
        if call.is_async and not (call.is_nccl and any(_feeds(x, call) for x in unheard)):
            call.inputs_at_start = [_bytes_of(x).clone() for x in call.inputs]
    if call.kind != "recv":  # one that stands ready for a message that never comes does no harm
        unheard[call] = None


def _feeds(earlier: Call, later: Call) -> bool:
    memory = {x.untyped_storage() for x in earlier.outputs if not x.is_sparse}
    return any(x.untyped_storage() in memory for x in later.inputs if not x.is_sparse)


def _bytes_of(tensor: torch.Tensor) -> torch.Tensor:
    if tensor.is_sparse or tensor.is_meta or not tensor.untyped_storage().nbytes():
        return torch.empty(0)
    dense = tensor.detach().resolve_conj().resolve_neg().contiguous()
    return dense.as_strided([dense.numel()], [1]).view(torch.uint8)


def _doing(calls: Sequence[Call]) -> dict[int, Waiting | str]:
    return {call.rank.rank: Waiting(call.intent, call.line) for call in calls}


def _complete(calls: Sequence[Call]) -> None:
    # This runs on the last rank to arrive, whose modes must not matter.
    with without_torch_function(), torch.inference_mode():
        try:
            error = _run(calls)
        except RuntimeError as failure:  # torch has no such operation for the dtype, say
            error = per_rank("The call failed.", describe(_doing(calls)), str(failure))
    for call in calls:
        if error:
            _unheard(call.rank)[call] = None
        else:
            _unheard(call.rank).pop(call, None)
        call.inputs_at_start = ()
        call.rank.simulation.end(call, error)


def _run(calls: Sequence[Call]) -> str:
    """Move the data, or return why not."""
    if calls[0].kind != "send" and len({call.terms() for call in calls}) > 1:
        return out_of_step(_doing(calls))
    found = list(routes(calls[0].kind, [x.inputs for x in calls], [x.outputs for x in calls]))
    if misfit := next((route for route in found if not route.fits()), None):
        sources, targets = (
            ", ".join(dict.fromkeys(map(type_name, side.values()))) for side in misfit
        )
        senders = name_ranks(calls[at].rank.rank for at in misfit.sources)
        receivers = name_ranks(calls[at].rank.rank for at in misfit.targets)
        way_out = (
            f"The {sources} of {senders} would go into the {targets} of {receivers}. "
            "These must have the same shape and dtype."
        )
        return per_rank("The ranks are out of step.", describe(_doing(calls)), way_out)
    for call in calls:
        if call.is_dropped and not call.is_nccl:
            rule = f"Rank {call.rank.rank} did not keep the result of its call, so gloo would hang."
            return per_rank(rule, describe(_doing(calls)), "Keep it, and call wait() on it.")
        if not all(map(torch.equal, call.inputs_at_start, map(_bytes_of, call.inputs))):
            rule = f"Rank {call.rank.rank} changed a tensor while it was being sent."
            way_out = "Call wait() on the result of the call before you write to its tensors."
            return per_rank(rule, describe(_doing(calls)), way_out)
    carry_out(found, [call.operation for call in calls])
    sent = sum(route.bytes_sent() for route in found)
    for call in calls:
        for count in call.counters:
            count(0 if call.kind == "recv" else sent)
    return ""
