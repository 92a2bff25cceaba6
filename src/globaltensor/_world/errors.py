"""Error messages that say what each rank did."""

import os
import sysconfig
from collections import defaultdict
from collections.abc import Iterable, Mapping
from itertools import groupby
from pathlib import Path
from types import FrameType
from typing import NamedTuple

import torch

from globaltensor._naming import public
from globaltensor._world.interface import Intent

FINISHED = "has finished its program"
IF_ONLY_SLOW = "If a rank is only slow, set GLOBALTENSOR_TIMEOUT to a larger number of seconds."
GLOBAL_TENSOR_REFUSED = (
    "A collective or a send needs local tensors, but got a global one. That has one value over all "
    "ranks already, so loss.item() is the whole loss, and to_global changes a layout. To send this "
    "rank's piece yourself, pass x.to_local()."
)

_MOST_LINES = 16
_OUR_CODE = (f"{Path(__file__).parents[1]}{os.sep}", f"{Path(torch.__file__).parent}{os.sep}")
_PYTHON_CODE = (f"{sysconfig.get_path('stdlib')}{os.sep}", "<frozen ")


@public("globaltensor.OutOfStepError")
class OutOfStepError(RuntimeError):
    """Ranks that must communicate are not making the same call."""


class Waiting(NamedTuple):
    """A rank that is inside an exchange, and the line of the user's code that took it there."""

    intent: Intent
    line: str


def is_users(frame: FrameType) -> bool:
    """Return whether a frame runs code that is not this package's, torch's or Python's."""
    return is_users_file(frame.f_code.co_filename)


def is_programs(frame: FrameType) -> bool:
    """Return whether a frame runs the user's own code, and not that of an installed library."""
    return is_programs_file(frame.f_code.co_filename)


def is_programs_file(path: str) -> bool:
    return is_users_file(path) and "site-packages" not in path and "dist-packages" not in path


def is_users_file(path: str) -> bool:
    is_python = path.startswith(_PYTHON_CODE) and "site-packages" not in path
    is_python |= path.endswith("typing_extensions.py")  # it wraps torch's deprecated functions
    return not is_python and not path.startswith(_OUR_CODE)


def child_cannot_communicate(rank: int, action: object) -> RuntimeError:
    return RuntimeError(
        f"Only the process of rank {rank} can communicate for it, but a spawned or forked child, "
        f"such as a DataLoader worker, began {action}. Give the child local tensors."
    )


def woken_out_of_turn(rank: int) -> RuntimeError:
    return RuntimeError(
        f"Simulated rank {rank} woke from a wait while another rank had the turn. Wait for its "
        "threads in a join, a future, a queue.Queue or an event, or use --backend processes."
    )


def user_line(frame: FrameType | None) -> str:
    """Return ``file:line`` of the innermost caller that is the user's."""
    while frame is not None and not is_users(frame):
        frame = frame.f_back
    return f"{frame.f_code.co_filename}:{frame.f_lineno}" if frame else ""


def type_name(tensor: torch.Tensor) -> str:
    return f"{str(tensor.dtype).removeprefix('torch.')}{list(tensor.shape)}"


def name_ranks(ranks: Iterable[int]) -> str:
    """Return text such as ``rank 1`` or ``ranks 0, 2-5``."""
    ordered = sorted(ranks)
    names: list[str] = []
    for _, pairs in groupby(enumerate(ordered), lambda pair: pair[1] - pair[0]):
        run = [str(rank) for _, rank in pairs]
        names += [f"{run[0]}-{run[-1]}"] if len(run) > 2 else run
    if len(names) > _MOST_LINES:
        names[3:] = ["...", f"{names[-1]} ({len(ordered)} in all)"]
    return f"rank{'s' if len(ordered) > 1 else ''} {', '.join(names)}"


def per_rank(rule: str, values: Mapping[int, str], way_out: str) -> str:
    """Return a message of the broken rule, each rank's value and a way out."""
    if len(values) <= _MOST_LINES:
        lines = [f"  rank {rank}: {values[rank]}" for rank in sorted(values)]
    else:
        alike = defaultdict(list)
        for rank in sorted(values):
            alike[values[rank]].append(rank)
        lines = [f"  {name_ranks(ranks)}: {value}" for value, ranks in alike.items()]
        if rest := [rank for ranks in list(alike.values())[_MOST_LINES:] for rank in ranks]:
            lines[_MOST_LINES:] = [f"  {name_ranks(rest)}: not shown"]
    return "\n".join([rule, *lines, way_out])


def describe(doing: Mapping[int, Waiting | str]) -> dict[int, str]:
    """Put what each rank is doing into words."""
    intents = {state.intent for state in doing.values() if isinstance(state, Waiting)}
    look_alike = len({str(intent) for intent in intents}) < len(intents)

    def in_words(state: Waiting | str) -> str:
        if isinstance(state, str):
            return state
        which = f" (tensor #{state.intent.fingerprint & 0xFFFFFF:06x})" if look_alike else ""
        return f"{state.intent}{which}{f', at {state.line}' if state.line else ''}"

    return {rank: in_words(state) for rank, state in doing.items()}


def out_of_step(doing: Mapping[int, Waiting | str]) -> str:
    """Return the message of an :class:`OutOfStepError`."""
    intents = {state.intent for state in doing.values() if isinstance(state, Waiting)}
    way_out = "Every rank must make the same communicating calls, in the same order."
    if len(intents) > 1 and len({str(intent) for intent in intents}) == 1:
        way_out = (
            "The calls match but the tensors do not. Every rank must pass the same tensor, "
            "computed by the same operators with the same numbers."
        )
    elif any(intent.action == "print" for intent in intents):
        way_out += (
            "\nPrinting a global tensor communicates. To print on one rank only, "
            "call text = str(x) on every rank first."
        )
    return per_rank("The ranks are out of step.", describe(doing), way_out)
