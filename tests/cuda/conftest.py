import multiprocessing
import os
import sys

import backends  # noqa: F401 (it lists what forked ranks import, which is replaced below)
import pytest
import torch

if "pretend_cuda" in sys.modules:
    # The server that forks the ranks is a new interpreter, and needs the devices too.
    os.environ["PYTHONPATH"] = os.pathsep.join(sys.path)
    multiprocessing.set_forkserver_preload(
        ["pretend_cuda", "globaltensor", "pytest", "torch._dynamo"]
    )


@pytest.fixture(autouse=True)
def _needs_cuda():
    if not torch.cuda.is_available():
        pytest.skip("there is no GPU; with a CPU build of torch, pass `-p pretend_cuda`")
