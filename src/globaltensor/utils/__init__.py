"""``global_view``, ``data``, and the other modules of ``torch.utils``."""

from typing import Any as _Any

import torch.utils as _torch_utils

from globaltensor._forwarding import torch_name as _torch_name
from globaltensor.utils import data, global_view

__all__ = ["data", "global_view"]


def __getattr__(name: str) -> _Any:
    return _torch_name(_torch_utils, name, __name__)
