"""Global tensors on PyTorch: one logical tensor, laid out over many ranks."""

from globaltensor import env, sbp
from globaltensor._values.placement import Placement as placement
from globaltensor._world.errors import OutOfStepError
from globaltensor._world.simulated import simulate
from globaltensor.docstr import add_docstr
