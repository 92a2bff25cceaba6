"""Torch's names and modules can be had under ours, and torch stays as it is."""

import importlib
import sys

import pytest
import torch

import globaltensor as flow


@pytest.mark.parametrize(
    "name",
    ["optim.lr_scheduler", "autograd.function", "nn.functional", "utils.data.sampler", "linalg"],
)
def test_a_submodule_is_torchs_own(name):
    theirs = importlib.import_module(f"torch.{name}")
    assert importlib.import_module(f"globaltensor.{name}") is theirs
    assert sys.modules[f"torch.{name}"].__spec__.name == f"torch.{name}"
    assert torch.optim.lr_scheduler.Optimizer is torch.optim.Optimizer


@pytest.mark.parametrize("name", ["nn.parallel", "utils.data", "utils.data.distributed"])
def test_a_submodule_of_ours_has_all_of_torchs_names(name):
    ours, theirs = (importlib.import_module(f"{root}.{name}") for root in ("globaltensor", "torch"))
    assert ours.__all__ == theirs.__all__
    (own,) = (x for x in theirs.__all__ if getattr(ours, x) is not getattr(theirs, x))
    assert issubclass(getattr(ours, own), getattr(theirs, own))


@pytest.mark.parametrize("name", ["no_such", "optim.no_such", "nn.utils.weight_norm", "_C"])
def test_other_imports_fail_and_change_nothing(name):
    with pytest.raises(ModuleNotFoundError):
        importlib.import_module(f"globaltensor.{name}")
    assert callable(torch.nn.utils.weight_norm)


def test_a_forwarded_function_returns_our_tensors():
    assert type(flow.as_tensor(torch.ones(1))) is flow.Tensor
    assert {type(x) for x in flow.sort(torch.ones(2))} == {flow.Tensor}
