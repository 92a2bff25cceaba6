"""Torch's tools for data parallelism on local tensors, without the set-up."""

from abc import ABCMeta
from typing import Any

import torch

from globaltensor._naming import public
from globaltensor._nn.trees import named_tensors
from globaltensor._tensor.tensor import GlobalTensor
from globaltensor._world.current import current_world
from globaltensor._world.default_group import ensure_default_group
from globaltensor._world.devices import device_type


class _StandsForTorchs(ABCMeta):
    """What torch's class has made is an instance of ours too, though not of a user's subclass."""

    def __instancecheck__(cls, instance: Any) -> bool:
        base: Any = cls.__base__
        if not cls.__module__.startswith("globaltensor."):
            return super().__instancecheck__(instance)
        return isinstance(instance, base)


@public("globaltensor.nn.parallel.DistributedDataParallel")
class DistributedDataParallel(
    torch.nn.parallel.DistributedDataParallel, metaclass=_StandsForTorchs
):
    """Torch's ``DistributedDataParallel``, which starts its process group by itself."""

    def __init__(
        self,
        module: torch.nn.Module,
        *args: Any,
        broadcast_parameters: bool | None = None,
        bucket_size: int | None = None,
        **options: Any,
    ) -> None:
        tensors = dict(named_tensors(module))
        if name := next((key for key, x in tensors.items() if isinstance(x, GlobalTensor)), None):
            raise ValueError(
                f"DistributedDataParallel needs a local module, but {name} is global. A global "
                "module needs no wrapper: give it a batch that is split(0)."
            )
        on_gpu = any(device_type(x.device) == "cuda" for x in tensors.values())
        ensure_default_group("cuda" if on_gpu else "cpu")
        if broadcast_parameters is not None:
            options["init_sync"] = broadcast_parameters
        super().__init__(module, *args, **options)

    def __getattr__(self, name: str) -> Any:
        """OneFlow returns the module itself, so its users look for the layers here."""
        try:
            return super().__getattr__(name)
        except AttributeError:
            if name == "module" or name.startswith("_"):
                raise
        return getattr(self.module, name)


@public("globaltensor.utils.data.DistributedSampler")
class DistributedSampler(torch.utils.data.DistributedSampler[Any], metaclass=_StandsForTorchs):
    """Torch's ``DistributedSampler``, which knows the rank without a process group."""

    def __init__(
        self,
        dataset: Any,
        num_replicas: int | None = None,
        rank: int | None = None,
        *args: Any,
        **options: Any,
    ) -> None:
        if not torch.distributed.is_initialized():
            num_replicas = current_world().size if num_replicas is None else num_replicas
            rank = current_world().rank if rank is None else rank
        super().__init__(dataset, num_replicas, rank, *args, **options)
