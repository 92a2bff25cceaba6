"""Small messages between processes, carried by gloo. Sending one never waits for its receiver.

There are two kinds. A *letter* arrives in order, once its receiver listens to the sender, which
takes a thread and two buffers. A *notice* arrives from any rank, a little later, and one thread
serves for all of them.
"""

import contextlib
import pickle
import struct
import threading
from collections import defaultdict, deque
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from globaltensor._torch_private import hidden_from_profiler
from globaltensor._world.background import in_background, join
from globaltensor._world.carriers import FIRST_TENSOR_TAG, disconnect
from globaltensor._world.rendezvous import Group

# gloo aborts on a message that is longer than its buffer, but accepts a shorter one.
FRAME_BYTES = 1 << 17
# Begins each frame: a mark that is never 0, whether more frames follow, the sender and the length.
_LABEL = struct.Struct("<??ii")
_LETTER_TAG, _NOTICE_TAG = range(FIRST_TENSOR_TAG - 2, FIRST_TENSOR_TAG)
# A rank runs at most one exchange ahead of a peer, so with two its letter never has to wait.
_STANDING_RECEIVES = 2
_MOST_UNCONFIRMED_FRAMES = 32
_SHORTEST_NAP_S, _LONGEST_NAP_S = 0.0002, 0.03


class Disconnected:
    """Delivered when the connection to a peer has ended, after the letters that did arrive."""


class Mail:
    """Background threads call ``deliver(sender, message)`` for each message that arrives."""

    def __init__(self, group: Group, deliver: Callable[[int, object], None]) -> None:
        self._group, self._deliver = group, deliver
        self._heard: set[int | None] = set()
        # By peer and tag. gloo drops a send whose handle is not kept until it is complete.
        self._unconfirmed: dict[tuple[int, int], list[Any]] = defaultdict(list)
        self._confirming: dict[tuple[int, int], threading.Thread] = {}
        self._sending = threading.Lock()
        self._closed = threading.Event()

    def listen_to(self, peer: int | None) -> None:
        """From now on, deliver the letters of a peer, or for None the notices of all."""
        if peer not in self._heard:
            self._heard.add(peer)
            in_background(partial(self._receive, peer), "listening")

    def send_letter(self, peer: int, message: object) -> bool:
        """Return whether the letter is too long to arrive without the help of its receiver."""
        return self._send(peer, _LETTER_TAG, message) > FRAME_BYTES

    def send_notice(self, peer: int, message: object) -> None:
        self._send(peer, _NOTICE_TAG, message)

    def flush_letters(self, patience: float) -> None:
        """Wait for the letters that were sent since the last call to be on their way."""
        with self._sending:
            keys = [key for key in self._unconfirmed if key[1] == _LETTER_TAG]
            threads = [self._confirming.pop(key) for key in keys if key in self._confirming]
            threads += [self._confirm(key) for key in keys if self._unconfirmed[key]]
        join(threads, patience)

    def close(self) -> None:
        """Cut every connection, which ends the threads that wait on them."""
        self._closed.set()
        disconnect(self._group)

    def _send(self, peer: int, tag: int, message: object) -> int:
        body, key = memoryview(pickle.dumps(message, pickle.HIGHEST_PROTOCOL)), (peer, tag)
        room = FRAME_BYTES - _LABEL.size
        with self._sending, hidden_from_profiler():
            try:
                for start in range(0, len(body), room):
                    part, more = body[start : start + room], start + room < len(body)
                    frame = bytearray(_LABEL.pack(True, more, self._group.rank(), len(part))) + part
                    self._unconfirmed[key].append(self._group.send([_as_tensor(frame)], peer, tag))
            except RuntimeError:
                if peer not in self._heard:  # or its listener says so, after the last letter
                    self._deliver(peer, Disconnected())
            if len(self._unconfirmed[key]) > _MOST_UNCONFIRMED_FRAMES:
                earlier = self._confirming.get(key)
                if earlier is None or not earlier.is_alive():  # one thread for a frozen peer
                    self._confirming[key] = self._confirm(key)
        return _LABEL.size + len(body)

    def _confirm(self, key: tuple[int, int]) -> threading.Thread:
        def wait_for_all() -> None:
            with contextlib.suppress(RuntimeError):
                while sends:
                    sends.pop().wait()

        sends, self._unconfirmed[key] = self._unconfirmed[key], []
        return in_background(wait_for_all, f"sending to rank {key[0]}")

    def _receive(self, peer: int | None) -> None:
        posted: deque[tuple[bytearray, Any]] = deque()
        unfinished: dict[int, bytearray] = defaultdict(bytearray)

        def post(frame: bytearray) -> None:
            frame[0], buffers = 0, [_as_tensor(frame)]
            with contextlib.suppress(RuntimeError):  # earlier frames may still have arrived
                if peer is None:
                    posted.append((frame, self._group.recv_anysource(buffers, _NOTICE_TAG)))
                else:
                    posted.append((frame, self._group.recv(buffers, peer, _LETTER_TAG)))

        for _ in range(_STANDING_RECEIVES):
            post(bytearray(FRAME_BYTES))
        while posted and (peer is not None or self._begins_to_arrive(posted[0][0])):
            frame, receive = posted.popleft()
            with contextlib.suppress(RuntimeError):
                receive.wait()
                _, more, sender, length = _LABEL.unpack_from(frame)
                unfinished[sender] += memoryview(frame)[_LABEL.size : _LABEL.size + length]
                if not more:
                    self._deliver(sender, pickle.loads(unfinished.pop(sender)))
            post(frame)
        if peer is not None:
            self._deliver(peer, Disconnected())

    def _begins_to_arrive(self, frame: bytearray) -> bool:
        """Watch the frame's mark, as nothing can end a wait of gloo's for any sender."""
        nap = _SHORTEST_NAP_S
        while not frame[0] and not self._closed.wait(nap):
            nap = min(2 * nap, _LONGEST_NAP_S)
        return not self._closed.is_set()


def _as_tensor(data: bytearray) -> torch.Tensor:
    return torch.frombuffer(data, dtype=torch.uint8)
