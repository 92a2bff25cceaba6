"""Operators restated through others, so that a split tensor need not be gathered."""

# Importing these enters their handlers in the registry.
from globaltensor._ops.restatements import (  # noqa: F401
    cells,
    compositions,
    experts,
    layers,
    losses,
    optimizers,
    parts,
    products,
    reductions,
    rows,
)
