"""Global tensors: the classes, how operators run on them, conversions and factories."""

# The classes must exist before the modules that implement their methods are imported.
from globaltensor._tensor import tensor as tensor
