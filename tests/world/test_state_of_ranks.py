"""What a process has once, each simulated rank has for itself: settings, seeds and operators."""

import contextlib
import gc
import importlib
import os
import random
import sys
import warnings
from functools import partial
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch
from backends import common_error, on_both, results, simulated
from torch.autograd import forward_ad
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.modules.module import register_module_forward_hook
from torch.nn.utils import parametrize

import globaltensor as flow

rank = flow.env.get_rank


def total(number=1):
    return flow.tensor(number).to_global(flow.placement.all("cpu"), flow.sbp.partial_sum).item()


@contextlib.contextmanager
def between(change, new, old):
    change(new)
    yield
    change(old)


def warning_is_an_error():
    try:
        warnings.warn("a warning", stacklevel=1)
    except UserWarning:
        return True
    return False


# Each block, with a way to see whether it is in force.
BLOCKS = {
    "sdpa": (partial(sdpa_kernel, SDPBackend.MATH), torch.backends.cuda.flash_sdp_enabled),
    "anomaly": (partial(torch.autograd.set_detect_anomaly, True), torch.is_anomaly_enabled),
    "warnings": (partial(warnings.catch_warnings, action="ignore"), warning_is_an_error),
    "dual level": (forward_ad.dual_level, lambda: forward_ad._current_level),
    "module hook": (
        partial(register_module_forward_hook, lambda module, args, result: result + 1),
        lambda: torch.nn.Identity()(0),
    ),
    "deterministic": (
        partial(between, torch.use_deterministic_algorithms, True, False),
        torch.are_deterministic_algorithms_enabled,
    ),
    "matmul precision": (
        partial(between, torch.set_float32_matmul_precision, "medium", "highest"),
        torch.get_float32_matmul_precision,
    ),
    "fp32 precision": (
        partial(torch.backends.flags, fp32_precision="tf32"),
        lambda: torch.backends.mkldnn.conv.fp32_precision,
    ),
    "cudnn": (partial(torch.backends.cudnn.flags, False), lambda: torch.backends.cudnn.enabled),
    "sparse checks": (
        torch.sparse.check_sparse_tensor_invariants,
        torch.sparse.check_sparse_tensor_invariants.is_enabled,
    ),
    "printing": (
        partial(torch._tensor_str.printoptions, precision=1),
        lambda: str(torch.tensor(0.25)),
    ),
    "parametrize": (parametrize.cached, lambda: parametrize._cache_enabled),
    "safe globals": (
        partial(torch.serialization.safe_globals, [Path]),
        lambda: Path in torch.serialization.get_safe_globals(),
    ),
    "environment": (partial(mock.patch.dict, os.environ, A_FLAG="1"), partial(os.getenv, "A_FLAG")),
    "directory": (partial(contextlib.chdir, Path(__file__).parents[1]), Path.cwd),
}


@pytest.mark.parametrize("takers", [{0}, {1}, {0, 1, 2}], ids=str)
@pytest.mark.parametrize(("block", "look"), BLOCKS.values(), ids=BLOCKS)
def test_setting_holds_in_its_block_and_on_its_rank_only(block, look, takers):
    def program():
        total()
        with block() if rank() in takers else contextlib.nullcontext():
            total()
            seen = look()
            total()
        return seen, total() and look()

    outside = look()
    with block():
        inside = look()
    assert inside != outside
    expected = [(inside if at in takers else outside, outside) for at in range(3)]
    assert flow.simulate(program, 3) == expected
    assert look() == outside


def test_stance_of_the_compiler_holds_in_its_block_only():
    compiler = importlib.import_module("torch._dynamo.eval_frame")

    def program():
        before = compiler._stance
        with torch.compiler.set_stance(["fail_on_recompile", "eager_on_recompile"][rank()]):
            inside = total() and compiler._stance.stance
        return inside, total() and compiler._stance == before

    assert flow.simulate(program) == [("fail_on_recompile", True), ("eager_on_recompile", True)]


def test_each_rank_records_its_own_warnings():
    def program():
        with warnings.catch_warnings(record=True, action="always") as caught:
            total()
            warnings.warn(f"of {rank()}", stacklevel=1)
            total()
        return [str(each.message) for each in caught]

    assert flow.simulate(program) == [["of 0"], ["of 1"]]


def derivatives():
    x, found = torch.tensor(3.0), []
    for _ in range(2):  # the second level must not see the tangents of the first
        with forward_ad.dual_level():
            x = x * forward_ad.make_dual(torch.tensor(2.0), torch.tensor(1.0 + rank()))
            total()
            found.append(forward_ad.unpack_dual(x).tangent.item())
    return found


@on_both
@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
def test_ranks_use_forward_ad_side_by_side(run):
    assert results(run(derivatives)) == [[3, 6], [6, 12]]


def test_dual_levels_that_overlap_in_part_are_refused():
    def program():
        with forward_ad.dual_level():
            total()
            if rank():
                total()
        with forward_ad.dual_level():
            total()

    with pytest.raises(RuntimeError, match=r"share one level\. Use --backend processes"):
        flow.simulate(program)
    with forward_ad.dual_level() as level:
        assert level == 0


def draw():
    return torch.rand(()).item(), np.random.rand(), random.random()


def seed(number):
    torch.manual_seed(number), np.random.seed(number), random.seed(number)


SEEDS = "import random, numpy, torch\ntorch.manual_seed(0); numpy.random.seed(0); random.seed(0)\n"


@pytest.fixture
def modules(pytester):
    pytester.syspathinsert()
    return pytester.makepyfile


def by_statement():
    from package import seeds  # noqa: F401


@pytest.mark.parametrize(
    "load",
    [by_statement, partial(importlib.import_module, "package.seeds"), lambda: __import__("outer")],
)
def test_seed_in_a_module_reaches_each_rank_when_it_first_imports_it(load, modules):
    modules(outer="import package.seeds", **{"package/__init__": "", "package/seeds": SEEDS})

    def program():
        seed(rank())
        before = draw() if rank() else None
        total()
        load()
        first = draw()
        by_statement()
        return before, first, draw()

    seed(1)
    own = draw()
    seed(0)
    stream = draw(), draw()
    for _ in range(2):
        assert flow.simulate(program) == [(None, *stream), (own, *stream)]


def test_settings_of_a_module_reach_each_rank(modules):
    modules(
        settings="""
        import os, warnings, torch
        torch.set_default_dtype(torch.float64)
        warnings.simplefilter("ignore")
        os.environ["A_FLAG"] = "1"
        with torch.random.fork_rng():
            torch.manual_seed(5)
        """
    )

    def program():
        torch.manual_seed(rank())
        __import__("settings")
        found = torch.get_default_dtype(), warning_is_an_error(), os.environ["A_FLAG"]
        return found, os.environ["RANK"], torch.initial_seed()

    assert flow.simulate(program) == [((torch.float64, False, "1"), str(at), at) for at in (0, 1)]


def test_what_a_module_sets_for_its_thread_reaches_each_rank(modules):
    modules(
        per_thread="""
        import numpy, torch
        torch.set_grad_enabled(False)
        torch.set_default_device("meta")
        torch.set_autocast_enabled("cpu", True)
        numpy.seterr(divide="raise")
        numpy.set_printoptions(precision=2)
        """
    )

    def look():
        modes = torch.is_grad_enabled(), torch.is_autocast_enabled("cpu"), torch.ones(1).is_meta
        return *modes, np.geterr()["divide"], str(np.array([1 / 3]))

    outside = look()
    found = flow.simulate(lambda: (look(), __import__("per_thread") and look()))
    assert found == [(outside, (False, True, True, "raise", "[0.33]"))] * 2
    assert look() == outside


def test_module_that_draws_from_a_ranks_own_seed_is_reported(modules):
    modules(draws="import torch\nNUMBER = torch.rand(())")
    _, error = simulated(lambda: (seed(rank()), __import__("draws")))
    assert "--backend processes" in common_error([error], RuntimeWarning)


def use_custom_operator():
    factor = 2 + rank()

    @torch.library.custom_op("ranks::scale", mutates_args=())
    def scale(x: torch.Tensor, own: bool) -> torch.Tensor:
        return x * (factor if own else 2)

    total()
    gc.collect()  # torch forgets the operator's object when it frees an earlier definition
    torch.library.register_fake("ranks::scale", lambda x, own: torch.empty_like(x))
    scale.register_autograd(lambda ctx, grad: (scale(grad, False), None))
    x = flow.ones(4, placement=flow.placement.all("cpu"), sbp=flow.sbp.split(0), requires_grad=True)
    without_rule = scale(x, False).tolist()
    flow.register_rule(scale, "...->...", example=(torch.ones(4), False))
    y = torch.ops.ranks.scale(x, False)
    y.sum().backward()
    return without_rule, y.tolist(), x.grad.tolist(), y.sbp, scale(torch.ones(()), True).item()


@on_both
def test_every_rank_defines_a_custom_operator(run):
    for _ in range(2):
        same = [2] * 4, [2] * 4, [2] * 4, (flow.sbp.split(0),)
        assert results(run(use_custom_operator)) == [(*same, 2), (*same, 3)]


def use_library():
    library, term = torch.library.Library("ranks_library", "DEF"), rank()
    library.define("shift(Tensor x) -> Tensor")
    library.impl("shift", lambda x: x + term, "CPU")
    return total() and torch.ops.ranks_library.shift(torch.ones(())).item()


@on_both
def test_every_rank_defines_a_library(run):
    assert results(run(use_library)) == [1, 2]


def test_operator_that_ranks_declare_differently_is_refused():
    def program():
        schema = ["(Tensor x) -> Tensor", "(Tensor x, int n) -> Tensor"][rank()]
        torch.library.custom_op("ranks::unlike", torch.clone, mutates_args=(), schema=schema)

    assert "--backend processes" in common_error(simulated(program)[1:], RuntimeError)


def test_python_is_as_it_was_after_a_run():
    def snapshot():
        owners = sys.modules["builtins"], os, importlib, random, np.random, torch.library.Library
        return [dict(vars(owner)) for owner in owners]

    flow.simulate(total)
    before = snapshot()
    flow.simulate(total)
    assert snapshot() == before
