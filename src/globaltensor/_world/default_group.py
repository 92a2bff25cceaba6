"""The default group of ``torch.distributed``, for those of our calls that hand over to torch."""

from globaltensor._world.current import current_world
from globaltensor._world.rendezvous import dist


def ensure_default_group(device_type: str) -> None:
    """Every rank calls this. A group that the program has made stays."""
    if dist.is_initialized():
        return
    backend = "cpu:gloo,cuda:nccl" if device_type == "cuda" else "gloo"
    if current_world().size > 1:
        dist.init_process_group(backend)
    else:  # no launcher has said where to meet
        dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)
