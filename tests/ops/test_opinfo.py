"""An even slice of torch's own operator samples, under many layouts, against plain torch.

Set OPINFO_SLICE=I/N for every Nth operator from the Ith. `tox -e opinfo` runs them all.
"""

import itertools
import os
import random
import re
import warnings

import pytest
import torch
from layouts import assert_same, spread
from torch.utils._pytree import tree_leaves, tree_map

import globaltensor as flow

with warnings.catch_warnings(action="ignore"):
    from torch.testing._internal.common_methods_invocations import op_db

pytestmark = pytest.mark.filterwarnings("ignore")

NOT_COMPARABLE = re.compile("empty|sparse|jiterator|triton|resize|partial_views")
# These make local tensors of their own, so they raise outside global_mode. The docs list them.
REFUSED = {"masked.std", "masked.var", "nn.functional.linear_cross_entropy.chunked_none"}
NARROW = {torch.float16, torch.bfloat16, torch.float32, torch.complex64}
FIRST, STEP = map(int, os.environ.get("OPINFO_SLICE", "0/14").split("/"))
OPS = sorted(op_db, key=lambda op: op.full_name)
OPS = [op for op in OPS if not NOT_COMPARABLE.search(op.full_name) and op.full_name not in REFUSED]

# On 5 ranks. Three-way splits are uneven or empty, and each placement leaves a rank outside.
GRID, ROW = [[3, 1], [0, 2]], [4, 0, 2]
LAYOUTS = [("first,last", GRID), ("P,first", GRID), ("last", ROW), ("P", ROW)]


def placed(layout, ranks):
    def place(x):
        first, last = ("S0", f"S{x.ndim - 1}") if x.ndim else ("B", "B")
        return spread(x, layout.replace("first", first).replace("last", last), ranks)

    return place


def evaluate(op, sample, variant, place):
    """Return the results, and then the gradients or the tensor that was written."""
    inputs = []

    def prepare(value):
        if not isinstance(value, torch.Tensor):
            return value
        inputs.append(place(value.detach().clone().requires_grad_(value.requires_grad)))
        return inputs[-1]

    arguments = (sample.input, *sample.args), sample.kwargs
    args, kwargs = tree_map(prepare, arguments, is_leaf=lambda x: isinstance(x, torch.Size))
    torch.manual_seed(0)
    if variant == "in place":
        return [op.inplace_variant(*args, **kwargs), args[0]]
    if variant == "out":
        like = op(*arguments[0], **arguments[1])
        out = tree_map(lambda x: place(torch.zeros_like(x)), like)
        torch.manual_seed(0)
        op(*args, **kwargs, out=out)
        return tree_leaves(out)
    result = op(*args, **kwargs)
    outputs = tree_leaves(
        sample.output_process_fn_grad(result) if variant == "backward" else result
    )
    losses = [y.abs().cos().sum() for y in outputs if getattr(y, "requires_grad", False)]
    if losses:
        leaves = [x for x in inputs if x.requires_grad]
        outputs += torch.autograd.grad(losses, leaves, materialize_grads=True)
    return outputs


def cases(op):
    """Yield a variant, a sample and plain torch's result."""
    supported = op.supported_dtypes("cpu")
    runs = [("forward", dtype) for dtype in (torch.int64, torch.bool, torch.complex128)]
    runs += [("backward" if op.supports_autograd else "forward", torch.float64)]
    runs += [("in place", torch.float64)] * (op.inplace_variant is not None)
    runs += [("out", torch.float64)] * op.supports_out
    for variant, dtype in runs:
        if dtype not in supported:
            continue
        torch.manual_seed(0)
        samples = list(itertools.islice(op.sample_inputs("cpu", dtype, variant == "backward"), 40))
        for sample in random.Random(variant + str(dtype)).sample(samples, min(2, len(samples))):
            leaves = tree_leaves((sample.input, sample.args, sample.kwargs))
            tensors = [x for x in leaves if isinstance(x, torch.Tensor)]
            try:
                expected = evaluate(op, sample, variant, lambda x: x)
            except Exception:
                continue  # plain torch refuses this variant of this sample
            results = [y for y in expected if isinstance(y, torch.Tensor)]
            if tensors and all(x.layout == torch.strided for x in tensors + results):
                yield variant, sample, expected


def tolerances(sample):
    """Those of ``assert_close`` for float64, unless the sample computes in less precision."""
    leaves = tree_leaves((sample.input, sample.args, sample.kwargs))
    dtypes = {
        getattr(leaf, "dtype", leaf)
        for leaf in leaves
        if isinstance(leaf, torch.Tensor | torch.dtype)
    }
    is_double = dtypes & {torch.float64, torch.complex128} and not dtypes & NARROW
    return {} if is_double else {"rtol": 1e-3, "atol": 1e-3}


@pytest.mark.parametrize("op", OPS[FIRST::STEP], ids=lambda op: op.full_name)
def test_operator_matches_plain_torch(op):
    found = list(cases(op))
    if not found:
        pytest.skip("it has no sample with a tensor argument")

    def check():
        for number, (variant, sample, expected) in enumerate(found):
            for layout in LAYOUTS[number % 2 :: 2]:
                try:
                    actual = evaluate(op, sample, variant, placed(*layout))
                    assert_same(actual, expected, **tolerances(sample))
                except Exception as error:
                    error.add_note(f"{variant} under {layout}: {sample.summary()}")
                    raise

    flow.simulate(check, 5)
