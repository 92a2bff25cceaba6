"""Results recorded from OneFlow 0.9.0, faults reported elsewhere, and the papers' traffic."""

from functools import partial
from pathlib import Path

import pytest
from backends import processes, results
from conformance import oneflow_surface, reported_faults, run, textbook, workflows

import globaltensor as flow

FOLDER = Path(__file__).parent / "conformance"
WORLD_SIZES = [1, 2, 3, 4]
CASES = {
    getattr(module, name): world_size
    for module in (oneflow_surface, reported_faults, workflows, textbook)
    for name, world_size in module.WORLD.items()
}


@pytest.mark.parametrize("world_size", WORLD_SIZES)
def test_cases_on_simulated_ranks(world_size):
    failures = flow.simulate(partial(run.check, flow, FOLDER / "cases"), world_size)
    assert failures == [[]] * world_size


@pytest.mark.parametrize("case", CASES)
def test_case_on_simulated_ranks(case):
    flow.simulate(partial(case, flow), CASES[case])


def run_all():
    for case, world_size in CASES.items():
        if world_size == flow.env.get_world_size():
            case(flow)
    return run.check(flow, FOLDER / "cases")


@pytest.mark.parametrize("world_size", WORLD_SIZES)
def test_all_cases_on_processes(world_size):
    assert results(processes(run_all, world_size)) == [[]] * world_size
