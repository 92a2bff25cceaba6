"""Messages and tensors to and from one other process, carried by gloo.

A wait in gloo cannot be interrupted, and may never end if the peer dies. So only background
threads wait there, and they report to an inbox, on which a rank can wait and still see Ctrl-C.

Sends and receives here outlast the calls that start them. They are hidden from torch's profiler,
which writes to freed memory if a transfer ends after the profile does.
"""

import contextlib
import pickle
import struct
import threading
import time
from collections import deque
from collections.abc import Callable, Collection, Iterator, Sequence
from datetime import timedelta
from queue import SimpleQueue
from typing import Any, NamedTuple

import torch

from globaltensor._torch_private import hidden_from_profiler
from globaltensor._world.rendezvous import Group

# gloo aborts on a message that is longer than its buffer, but accepts a shorter one.
FRAME_BYTES = 1 << 17
_LENGTH = struct.Struct("<q")
_MESSAGE_TAG, _SPARE_TAG, _FIRST_TENSOR_TAG = range(3)
# A rank runs at most one exchange ahead of a peer, so with two its header never has to wait.
_STANDING_RECEIVES = 2
_MOST_UNCONFIRMED_FRAMES = 16
_WAKE_WITHIN_S = 0.2


class Gone(NamedTuple):
    """The last message on a link."""

    how: str


class Moved(NamedTuple):
    """The tensors of one call to :meth:`Link.move` have all been sent and received."""

    epoch: int


Inbox = SimpleQueue[tuple[int, object]]


class Link:
    """Puts each message from ``peer`` into ``inbox``, in order, and :class:`Gone` at the end."""

    def __init__(self, group: Group, peer: int, inbox: Inbox) -> None:
        self._group, self._peer, self._inbox = group, peer, inbox
        self._unconfirmed: deque[Any] = deque()
        self._sending = threading.RLock()
        self._hung_up = False
        self.listener = self.mover = self._in_background(self._listen)

    def send(self, message: object) -> None:
        """Start sending an object of any size. A peer that is gone does not get it."""
        body = pickle.dumps(message, pickle.HIGHEST_PROTOCOL)
        data = _as_tensor(bytearray(_LENGTH.pack(len(body))) + body)
        frames = data.split(FRAME_BYTES) if data.nbytes > FRAME_BYTES else [data]
        with self._sending, hidden_from_profiler(), contextlib.suppress(RuntimeError):
            if self._hung_up:
                return
            self._hung_up = isinstance(message, Gone)
            for frame in frames:
                self._unconfirmed.append(self._group.send([frame], self._peer, _MESSAGE_TAG))
                if len(self._unconfirmed) > _MOST_UNCONFIRMED_FRAMES:
                    self._unconfirmed.popleft().wait()

    def move(
        self, sends: Sequence[torch.Tensor], receives: Sequence[torch.Tensor], epoch: int
    ) -> None:
        """Start moving contiguous tensors. :class:`Moved` follows, unless the peer goes first."""
        # A tag for each epoch keeps what an abandoned exchange left behind from ever matching.
        tag = _FIRST_TENSOR_TAG + epoch

        def carry() -> None:
            with contextlib.suppress(RuntimeError):
                pending = [self._group.recv([buffer], self._peer, tag) for buffer in receives]
                pending += [self._group.send([data], self._peer, tag) for data in sends]
                while pending:
                    pending.pop().wait()
                self._inbox.put((self._peer, Moved(epoch)))

        self.mover = self._in_background(carry)

    def cut(self) -> None:
        """Wake the threads that wait on this group: gloo disconnects when a wait expires."""
        with hidden_from_profiler(), contextlib.suppress(RuntimeError):
            never = self._group.recv([_as_tensor(bytearray(1))], self._peer, _SPARE_TAG)
            never.wait(timedelta(milliseconds=1))

    def _in_background(self, job: Callable[[], None]) -> threading.Thread:
        job = hidden_from_profiler()(job)  # a profiler can watch all threads
        thread = threading.Thread(target=job, name=f"link to rank {self._peer}", daemon=True)
        thread.start()
        return thread

    def _listen(self) -> None:
        frames = self._frames()
        message: object = None
        while not isinstance(message, Gone):
            message = _assemble(frames)
            self._inbox.put((self._peer, message))
        # The answer tells a leaving peer that all it sent has arrived; closing sooner can lose it.
        self.send(message)

    def _frames(self) -> Iterator[memoryview]:
        """Yield frames until the connection is lost. Each is valid until the next is asked for."""
        posted: deque[tuple[bytearray, Any]] = deque()

        def post(buffer: bytearray) -> None:
            with contextlib.suppress(RuntimeError):  # earlier frames may still have arrived
                work = self._group.recv([_as_tensor(buffer)], self._peer, _MESSAGE_TAG)
                posted.append((buffer, work))

        for _ in range(_STANDING_RECEIVES):
            post(bytearray(FRAME_BYTES))
        with contextlib.suppress(RuntimeError):
            while posted:
                buffer, work = posted.popleft()
                work.wait()
                yield memoryview(buffer)
                post(buffer)


def close(links: Collection[Link], patience: float) -> None:
    """End the threads of links on which :class:`Gone` was sent, by force if no answer comes."""
    _join([link.listener for link in links], patience)
    # A mover that is still waiting belongs to an abandoned exchange, and would wait for ever.
    _join([link.mover for link in links], _WAKE_WITHIN_S)
    for link in links:
        if link.listener.is_alive() or link.mover.is_alive():
            link.cut()
            _join([link.listener, link.mover], _WAKE_WITHIN_S)


def _join(threads: Sequence[threading.Thread], patience: float) -> None:
    deadline = time.monotonic() + patience
    for thread in threads:
        thread.join(max(0.0, deadline - time.monotonic()))


def _assemble(frames: Iterator[memoryview]) -> object:
    """Return the next message."""
    data = bytearray()
    for frame in frames:
        length = _LENGTH.size + _LENGTH.unpack_from(data or frame)[0]
        data += frame[: length - len(data)]
        if len(data) == length:
            return pickle.loads(memoryview(data)[_LENGTH.size :])
    return Gone("has died, or the connection to it was lost")


def _as_tensor(data: bytearray) -> torch.Tensor:
    return torch.frombuffer(data, dtype=torch.uint8)
