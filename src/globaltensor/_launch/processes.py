"""Starts the ranks of a job as processes on this machine, and leaves none of them behind."""

import codecs
import contextlib
import os
import selectors
import signal
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch.distributed as dist

from globaltensor._world.output import LabelledStream

Process = subprocess.Popen[bytes]

LOOPBACK = "127.0.0.1"
LOOPBACK_ONLY = dict.fromkeys(
    ["GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"], "lo0" if sys.platform == "darwin" else "lo"
)
_POLL_S = 0.05
_LOOK_FOR_LAUNCHER_S = 0.5
# Long enough for the other ranks to say what they were waiting for.
_GRACE_AFTER_FAILURE_S = 4.0
_GRACE_AFTER_SIGNAL_S = 2.0


def refuse_windows(feature: str) -> None:
    """For what needs POSIX's signals, or ``select`` on a pipe."""
    if sys.platform == "win32":
        raise ValueError(f"{feature} does not work on Windows. Use Linux under WSL 2.")


@contextlib.contextmanager
def loopback_store(port: int = 0) -> Iterator[int]:
    """Host the store at which ranks meet, and yield its port, by default a free one."""
    # Left to itself, torch would listen on every interface.
    listener = socket.create_server((LOOPBACK, port))
    port = listener.getsockname()[1]
    store = dist.TCPStore(  # type: ignore[attr-defined]
        LOOPBACK, port, is_master=True, master_listen_fd=listener.detach(), multi_tenant=True
    )
    try:
        yield port
    finally:
        del store


@contextlib.contextmanager
def loopback_job(size: int) -> Iterator[list[dict[str, str]]]:
    """Host a job's store, and yield the environment variables of each rank."""
    with loopback_store() as port:
        shared = LOOPBACK_ONLY | {
            "WORLD_SIZE": str(size),
            "LOCAL_WORLD_SIZE": str(size),
            "MASTER_ADDR": LOOPBACK,
            "MASTER_PORT": str(port),
            "TORCHELASTIC_USE_AGENT_STORE": "True",
            "OMP_NUM_THREADS": os.environ.get("OMP_NUM_THREADS", "1"),
            "PYTHONUNBUFFERED": "1",
        }
        yield [shared | {"RANK": str(rank), "LOCAL_RANK": str(rank)} for rank in range(size)]


@contextlib.contextmanager
def start_ranks(command: Sequence[str], size: int, **options: Any) -> Iterator[list[Process]]:
    """Run ``command`` once per rank, with ``Popen``'s options. Leaving the block stops them all."""
    processes: list[Process] = []
    with loopback_job(size) as environments, contextlib.ExitStack() as pipes:
        try:
            for environment in environments:
                process = subprocess.Popen(command, env=os.environ | environment, **options)
                processes.append(pipes.enter_context(process))
            yield processes
        finally:
            _stop(processes)


def run_ranks(command: Sequence[str], size: int) -> int:
    """Run ``command`` once per rank, label the output, and return the job's exit status."""
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with start_ranks(command, size, **pipes) as processes, _Relay(processes) as relay:
        try:
            while (codes := _exit_codes(processes)).count(None) and not any(codes):
                relay.forward(_POLL_S)
        except KeyboardInterrupt:
            # A terminal interrupts the ranks too, and they may have cleaning up to do.
            relay.forward_until_exit(_GRACE_AFTER_SIGNAL_S)
            raise
        relay.forward_until_exit(_GRACE_AFTER_FAILURE_S)
        codes = _exit_codes(processes)
    for rank, code in enumerate(codes):
        if code is not None and code < 0:
            print(f"globaltensor: rank {rank} ended: {signal.strsignal(-code)}", file=sys.stderr)
    return job_status(code for code in codes if code is not None)


def end_with_launcher() -> None:
    """In a rank: exit if the launcher is killed, and so cannot stop this process."""
    launcher = os.getppid()

    def watch() -> None:
        while os.getppid() == launcher:
            time.sleep(_LOOK_FOR_LAUNCHER_S)
        os._exit(1)

    threading.Thread(target=watch, name="launcher watch", daemon=True).start()


def job_status(exit_codes: Iterable[int]) -> int:
    """Return the exit status that best explains how the ranks ended, as a shell would give it."""
    # A rank that loses a peer ends with Python's 1, so any other failure is nearer the cause.
    code = min(exit_codes, key=lambda code: (code == 0, code == 1))
    return code if code >= 0 else 128 - code


def _exit_codes(processes: Sequence[Process]) -> list[int | None]:
    return [process.poll() for process in processes]


def _stop(processes: Sequence[Process]) -> None:
    deadline = time.monotonic() + _GRACE_AFTER_SIGNAL_S
    try:
        for process in processes:
            process.terminate()
        while None in _exit_codes(processes) and time.monotonic() < deadline:
            time.sleep(_POLL_S)
    finally:
        for process in processes:
            process.kill()
            process.wait()


class _Relay(contextlib.AbstractContextManager["_Relay"]):
    """Copies what the ranks write to our own streams, with each line labelled."""

    def __init__(self, processes: Sequence[Process]) -> None:
        self._processes = processes
        self._writer = 0
        self._streams = [LabelledStream(s, lambda: self._writer) for s in (sys.stdout, sys.stderr)]
        self._pipes = selectors.DefaultSelector()
        for rank, process in enumerate(processes):
            for pipe, stream in zip((process.stdout, process.stderr), self._streams, strict=True):
                assert pipe is not None
                decoder = codecs.getincrementaldecoder(stream.encoding or "utf-8")("replace")
                self._pipes.register(pipe, selectors.EVENT_READ, (rank, stream, decoder))

    def forward(self, patience: float) -> bool:
        """Copy what comes within ``patience`` seconds, and return whether anything did."""
        ready = self._pipes.select(patience)
        for pipe, _ in ready:
            self._writer, stream, decoder = pipe.data
            chunk = os.read(pipe.fd, 1 << 16)
            stream.write(decoder.decode(chunk, final=not chunk))
            if not chunk:
                self._pipes.unregister(pipe.fileobj)
        sys.stdout.flush()
        return bool(ready)

    def forward_until_exit(self, patience: float) -> None:
        """Copy until every rank has ended and its pipes are empty, or ``patience`` runs out."""
        deadline = time.monotonic() + patience
        while None in _exit_codes(self._processes) and time.monotonic() < deadline:
            self.forward(_POLL_S)
        # One read empties a pipe. Waiting for its end would wait for a rank's own children.
        self.forward(0)

    def __exit__(self, *_: object) -> None:
        self._pipes.close()
        for stream in self._streams:
            stream.finish()
