"""Runs one function on simulated ranks or on processes, and returns how each rank ended."""

import multiprocessing
import os
import time

import pytest
import torch

import globaltensor as flow
from globaltensor._launch.processes import loopback_job

HUNG_AFTER_S = 120

# Ranks are forked from a server that has imported torch once, so a job starts in milliseconds.
_forks = multiprocessing.get_context("forkserver")
_forks.set_forkserver_preload(["globaltensor", "pytest", "torch._dynamo"])


def simulated(fn, size=2):
    """Return what ``fn()`` returned or raised on each rank."""
    return flow.simulate(lambda: _outcome(fn), size)


def processes(fn, size=2, **variables):
    """The same, for a function that pickles. A rank that dies gives ``ChildProcessError(code)``."""
    with loopback_job(size) as environments:
        return in_job(fn, [environment | variables for environment in environments])


def in_job(fn, environments):
    """The same, with one process for each of these sets of environment variables."""
    pipes = [_forks.Pipe(duplex=False) for _ in environments]
    ranks = [
        _forks.Process(target=_be_rank, args=(fn, environment, writer))
        for environment, (_, writer) in zip(environments, pipes, strict=True)
    ]
    try:
        for rank, (_, writer) in zip(ranks, pipes, strict=True):
            rank.start()
            writer.close()
        return [_ending(rank, reader) for rank, (reader, _) in zip(ranks, pipes, strict=True)]
    finally:
        for rank, (reader, _) in zip(ranks, pipes, strict=True):
            reader.close()
            if rank.is_alive():
                rank.kill()
                rank.join()


def by_collectives(fn, size=2):
    """The same, with gloo's collectives for groups of any size."""
    return processes(fn, size, GLOBALTENSOR_DIRECT_RANKS="0")


on_both = pytest.mark.parametrize("run", [simulated, processes])


def results(outcomes):
    """Return the outcomes, none of which may be an error."""
    for outcome in outcomes:
        if isinstance(outcome, BaseException):
            raise outcome
    return outcomes


def common_error(outcomes, kind):
    """Return the text of the error that every one of these ranks raised."""
    assert [type(outcome) for outcome in outcomes] == [kind] * len(outcomes), outcomes
    (text,) = {str(outcome) for outcome in outcomes}
    return text


def wait_until(condition):
    deadline = time.monotonic() + HUNG_AFTER_S
    while not condition():
        assert time.monotonic() < deadline, "this will never happen"
        time.sleep(0.01)


def _outcome(fn):
    try:
        return fn()
    except Exception as error:
        return error


def _be_rank(fn, environment, writer):
    os.environ.update(environment)
    torch.set_num_threads(1)
    writer.send(_outcome(fn))


def _ending(rank, reader):
    assert reader.poll(HUNG_AFTER_S), "a rank hangs"
    try:
        outcome = reader.recv()
    except EOFError:
        outcome = None
    rank.join(HUNG_AFTER_S)
    assert rank.exitcode is not None, "a rank does not exit"
    return ChildProcessError(rank.exitcode) if rank.exitcode else outcome
