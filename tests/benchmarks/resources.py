"""Measure memory, growth with size, and start-up times. Linux only, as it reads /proc."""

import argparse
import random
import re
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch

import globaltensor as flow
from globaltensor._boxing.cells import plan_for
from globaltensor._values.layout import Layout

S0, S1, B, P = flow.sbp.split(0), flow.sbp.split(1), flow.sbp.broadcast, flow.sbp.partial_sum
CONVERSIONS = {"S0->S1": (S0, S1), "P->S0": (P, S0)}


def megabytes(field):
    return int(re.search(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[1]) / 1024


def median_seconds(work, repeats):
    def once():
        start = time.perf_counter()
        work()
        return time.perf_counter() - start

    return statistics.median([once() for _ in range(repeats)])


def conversion(name, side):
    """Runs on two new processes: memory that an earlier conversion freed would hide the peak."""
    torch.set_num_threads(1)
    source, target = CONVERSIONS[name]

    def made(side):
        piece = flow.ones(side // (2 if source == S0 else 1), side)
        return piece.to_global(flow.placement.all("cpu"), source)

    made(64).to_global(sbp=target)
    Path("/proc/self/clear_refs").write_text("5")  # forget the peak so far
    idle = megabytes("VmRSS")
    x = made(side)
    target_bytes = x.to_global(sbp=target).to_local().nbytes
    seconds = median_seconds(lambda: x.to_global(sbp=target), 9)
    peak = megabytes("VmHWM") - idle
    if flow.env.get_rank() == 0:
        print(
            f"{name} of {side * side * 4 >> 20} MB: {seconds * 1e3:.0f} ms, peak {peak:.0f} MB "
            f"(source piece {x.to_local().nbytes >> 20} MB, target piece {target_bytes >> 20} MB)"
        )


def changing_shapes():
    everyone, sizes = flow.placement.all("cpu"), random.Random(0)
    model = flow.nn.Sequential(flow.nn.Linear(8, 16), flow.nn.ReLU(), flow.nn.Linear(16, 1))
    optimizer = torch.optim.Adam(model.to_global(everyone, B).parameters())
    memory = []
    for step in range(1, 10_001):
        x = flow.ones(sizes.randint(1, 100), sizes.randint(1, 100), 8, placement=everyone, sbp=S0)
        model(x).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
        if step % 2000 == 0:
            memory.append(round(megabytes("VmRSS")))
    return memory


def all_reduce():
    return flow.ones(256, placement=flow.placement.all("cpu"), sbp=P).to_global(sbp=B)


def planning_seconds():
    """Each call has another placement, so that no cache helps."""
    everyone = flow.placement("cpu", random.sample(range(1024), 1024))
    layouts = Layout(everyone, (P,)), Layout(everyone, (B,))
    return median_seconds(lambda: plan_for(*layouts, (4096, 4096), 0).rounds_of(0), 1)


def gate_milliseconds(count=200):
    example = '''
def f{}():
    """
    >>> import globaltensor as flow
    >>> flow.ones(2).to_global(flow.placement.all("cpu"), flow.sbp.split(0)).sum().item()
    4.0
    """
'''

    def seconds(docstrings):
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, "sample.py").write_text("".join(map(example.format, range(docstrings))))
            command = [sys.executable, "-m", "pytest", "--doctest-ranks=2", "sample.py"]
            return median_seconds(
                lambda: subprocess.run(command, check=True, capture_output=True, cwd=folder), 3
            )

    return (seconds(count + 1) - seconds(1)) / count * 1e3


def import_seconds():
    code = "import time, torch; t = time.time(); import globaltensor; print(time.time() - t)"
    return statistics.median(
        float(subprocess.check_output([sys.executable, "-c", code])) for _ in range(5)
    )


def measure_all():
    launch = [sys.executable, "-m", "globaltensor", "run", "--backend", "processes", "-n", "2"]
    for name in CONVERSIONS:
        for side in "2048", "4096", "8192":
            subprocess.run([*launch, __file__, "--conversion", name, side], check=True)
    print(f"import, beyond torch: {import_seconds():.2f} s")
    print(f"simulate on 2 ranks: {median_seconds(lambda: flow.simulate(int), 101) * 1e3:.1f} ms")
    seconds = median_seconds(lambda: flow.simulate(all_reduce, 1024), 3)
    print(f"all-reduce of 1 KB on 1,024 ranks, with their start: {seconds:.2f} s")
    seconds = statistics.median(planning_seconds() for _ in range(9))
    print(f"planning a P to B for one of 1,024 ranks: {seconds * 1e3:.0f} ms")
    print(f"the gate, for each docstring: {gate_milliseconds():.1f} ms")
    print(f"MB after every 2,000 steps with changing shapes: {flow.simulate(changing_shapes)[0]}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--conversion", nargs=2, help=argparse.SUPPRESS)  # how ranks are started
    if chosen := parser.parse_args().conversion:
        conversion(chosen[0], int(chosen[1]))
    else:
        measure_all()


if __name__ == "__main__":
    main()
