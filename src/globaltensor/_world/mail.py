"""Small messages between processes, carried by gloo. Sending one never waits for its receiver.

A *letter* arrives at once, but only if its receiver listens to the sender, which takes a thread and
two large buffers. A *notice* always arrives, a little later: one thread looks after a small buffer
for each rank. (gloo can receive from any rank, but one that exits can block that for all the rest.)
"""

import contextlib
import pickle
import struct
import threading
from collections import defaultdict, deque
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import numpy.typing as npt
import torch

from globaltensor._torch_private import hidden_from_profiler
from globaltensor._world.background import in_background, join
from globaltensor._world.carriers import LETTER_TAG, NOTICE_TAG, disconnect, see_through
from globaltensor._world.rendezvous import Group

Frame = npt.NDArray[np.uint8]

# A message travels in frames. gloo aborts on one that is longer than its buffer, but not shorter.
LETTER_FRAME_BYTES, NOTICE_FRAME_BYTES = 1 << 17, 1 << 10
# Begins each frame: a mark that is never 0, whether more frames follow, and the length.
_LABEL = struct.Struct("<??i")
# Announcements aside, a rank is at most one exchange ahead of a peer, so with two no letter waits.
_STANDING_RECEIVES = 2
_MOST_UNCONFIRMED_FRAMES = 32
_SHORTEST_NAP_S, _LONGEST_NAP_S = 0.0002, 0.03


class Disconnected:
    """Delivered when the connection to a peer has ended, after the letters that did arrive."""


class Mail:
    """Background threads call ``deliver(sender, message)`` for each message that arrives."""

    def __init__(self, group: Group, deliver: Callable[[int, object], None]) -> None:
        self._group, self._deliver = group, deliver
        self._heard: set[int] = set()
        # These three are by peer and tag.
        self._unconfirmed: dict[tuple[int, int], list[Any]] = defaultdict(list)
        self._confirming: dict[tuple[int, int], threading.Thread] = {}
        self._unfinished: dict[tuple[int, int], bytearray] = defaultdict(bytearray)
        self._sending = threading.Lock()
        self._closed = threading.Event()

    def listen_for_notices(self) -> None:
        in_background(self._receive_notices, "listening")

    def listen_to(self, peer: int) -> None:
        if peer not in self._heard:
            self._heard.add(peer)
            in_background(partial(self._receive_letters, peer), "listening")

    def send_letter(self, peer: int, message: object) -> bool:
        """Return whether the letter is too long to arrive without the help of its receiver."""
        return self._send(peer, LETTER_TAG, LETTER_FRAME_BYTES, message) > 1

    def send_notice(self, peer: int, message: object) -> None:
        self._send(peer, NOTICE_TAG, NOTICE_FRAME_BYTES, message)

    def flush_letters(self, patience: float = threading.TIMEOUT_MAX) -> None:
        """Wait for the letters that have been sent to be on their way."""
        join(self.give_up_letters(), patience)

    def give_up_letters(self) -> list[threading.Thread]:
        """Leave the letters that have been sent to threads, for which no later flush waits."""
        with self._sending:
            keys = [key for key in self._unconfirmed if key[1] == LETTER_TAG]
            threads = [self._confirming.pop(key) for key in keys if key in self._confirming]
            return threads + [self._confirm(key) for key in keys if self._unconfirmed[key]]

    def close(self) -> None:
        """Cut every connection, which ends the threads that wait on them."""
        self._closed.set()
        disconnect(self._group)

    def _send(self, peer: int, tag: int, frame_bytes: int, message: object) -> int:
        """Return the number of frames."""
        body, key = memoryview(pickle.dumps(message, pickle.HIGHEST_PROTOCOL)), (peer, tag)
        starts = range(0, len(body), frame_bytes - _LABEL.size)
        with self._sending, hidden_from_profiler():
            try:
                for start in starts:
                    part = body[start : start + starts.step]
                    frame = bytearray(_LABEL.pack(True, start < starts[-1], len(part))) + part
                    self._unconfirmed[key].append(self._group.send([_as_tensor(frame)], peer, tag))
            except RuntimeError:
                if peer not in self._heard:  # or its listener says so, after the last letter
                    self._deliver(peer, Disconnected())
            if len(self._unconfirmed[key]) > _MOST_UNCONFIRMED_FRAMES:
                earlier = self._confirming.get(key)
                if earlier is None or not earlier.is_alive():  # one thread for a frozen peer
                    self._confirming[key] = self._confirm(key)
        return len(starts)

    def _confirm(self, key: tuple[int, int]) -> threading.Thread:
        sends, self._unconfirmed[key] = self._unconfirmed[key], []
        return see_through(sends)

    def _receive_letters(self, peer: int) -> None:
        frames = np.zeros((_STANDING_RECEIVES, LETTER_FRAME_BYTES), np.uint8)
        posted = deque((frame, self._post(peer, LETTER_TAG, frame)) for frame in frames)
        while self._take(peer, LETTER_TAG, *(oldest := posted.popleft())):
            posted.append((oldest[0], self._post(peer, LETTER_TAG, oldest[0])))
        self._deliver(peer, Disconnected())

    def _receive_notices(self) -> None:
        # gloo cannot wait for one of many receives, so this looks for frames that have their mark.
        frames = np.zeros((self._group.size(), NOTICE_FRAME_BYTES), np.uint8)
        peers = set(range(len(frames))) - {self._group.rank()}
        posted = {peer: self._post(peer, NOTICE_TAG, frames[peer]) for peer in peers}
        nap = _LONGEST_NAP_S
        while not self._closed.wait(nap):
            nap = min(2 * nap, _LONGEST_NAP_S)
            marks = frames[:, 0].copy()  # nonzero() raises if a frame arrives while it looks
            for peer in marks.nonzero()[0].tolist():
                self._take(peer, NOTICE_TAG, frames[peer], posted[peer])
                posted[peer], nap = self._post(peer, NOTICE_TAG, frames[peer]), _SHORTEST_NAP_S

    def _post(self, peer: int, tag: int, frame: Frame) -> Any:
        """Begin to receive a frame. Return None if the connection has ended."""
        frame[0] = 0
        with contextlib.suppress(RuntimeError):
            return self._group.recv([_as_tensor(frame)], peer, tag)

    def _take(self, peer: int, tag: int, frame: Frame, receive: Any) -> bool:
        """Wait for a frame, deliver the message that it ends, and return whether it came."""
        if receive is None:
            return False
        try:
            receive.wait()
        except RuntimeError:
            return False
        _, more, length = _LABEL.unpack_from(frame.data)
        self._unfinished[peer, tag] += frame.data[_LABEL.size : _LABEL.size + length]
        if not more:
            self._deliver(peer, pickle.loads(self._unfinished.pop((peer, tag))))
        return True


def _as_tensor(data: bytearray | Frame) -> torch.Tensor:
    return torch.frombuffer(data, dtype=torch.uint8)
