"""Results recorded from OneFlow 0.9.0, and faults reported against other sharded tensors."""

from functools import partial
from pathlib import Path

import pytest
from backends import processes, results
from conformance import reported_faults, run

import globaltensor as flow

FOLDER = Path(__file__).parent / "conformance"
WORLD_SIZES = [1, 2, 3, 4]


@pytest.mark.parametrize("world_size", WORLD_SIZES)
def test_cases_on_simulated_ranks(world_size):
    failures = flow.simulate(partial(run.check, flow, FOLDER / "cases"), world_size)
    assert failures == [[]] * world_size


@pytest.mark.parametrize(("name", "world_size"), reported_faults.WORLD.items())
def test_reported_fault_on_simulated_ranks(name, world_size):
    flow.simulate(partial(getattr(reported_faults, name), flow), world_size)


def run_all():
    for name, world_size in reported_faults.WORLD.items():
        if world_size == flow.env.get_world_size():
            getattr(reported_faults, name)(flow)
    return run.check(flow, FOLDER / "cases")


@pytest.mark.parametrize("world_size", WORLD_SIZES)
def test_cases_and_reported_faults_on_processes(world_size):
    assert results(processes(run_all, world_size)) == [[]] * world_size
