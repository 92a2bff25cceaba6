"""How an operator runs on global tensors: look it up, decide on a step, and run the step."""

# Importing these enters their handlers in the registry.
from globaltensor._ops import conversions, memory, restatements

__all__ = ["conversions", "memory", "restatements"]
