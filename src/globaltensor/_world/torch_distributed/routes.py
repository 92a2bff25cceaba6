"""What each call of ``torch.distributed`` does with its tensors, once its ranks have made it."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import reduce
from typing import Any, NamedTuple

import torch

# Each rank's tensors, by its place in the group.
ByRank = Sequence[Sequence[torch.Tensor]]


class Route(NamedTuple):
    """The sources, combined if there are several, are written to every target."""

    sources: Mapping[int, torch.Tensor]
    targets: Mapping[int, torch.Tensor]

    def fits(self) -> bool:
        tensors = [*self.sources.values(), *self.targets.values()]
        # A flat buffer may stand for any shape, and a dimension of size 1 changes nothing.
        shapes = {tuple(size for size in x.shape if size != 1) for x in tensors if x.numel()}
        is_one_shape = sum(len(shape) > 1 for shape in shapes) <= 1
        return is_one_shape and len({(x.dtype, x.numel(), x.layout) for x in tensors}) == 1

    def bytes_sent(self) -> int:
        """Count as for global tensors: one rank collects the sources, and passes the result on."""
        stays = not self.sources.keys().isdisjoint(self.targets)
        data = next(iter(self.sources.values()))
        return (len(self.sources) + len(self.targets) - 1 - stays) * data.numel() * data.itemsize


def routes(kind: str, inputs: ByRank, outputs: ByRank) -> Iterator[Route]:
    """A rank that gives or gets nothing, as most do in a call with a root, has no such tensors."""

    def column(tensors: ByRank, at: int) -> dict[int, torch.Tensor]:
        return {rank: own[at] for rank, own in enumerate(tensors) if own}

    ranks = range(len(inputs))
    if kind in ("all-reduce", "reduce", "broadcast", "send"):
        yield Route(column(inputs, 0), column(outputs, 0))
    elif kind in ("all-gather", "gather"):
        yield from (Route({rank: inputs[rank][0]}, column(outputs, rank)) for rank in ranks)
    elif kind in ("reduce-scatter", "scatter"):
        yield from (Route(column(inputs, rank), {rank: outputs[rank][0]}) for rank in ranks)
    elif kind == "all-to-all":
        yield from (Route({a: inputs[a][b]}, {b: outputs[b][a]}) for a in ranks for b in ranks)


_COMBINE: dict[str, Callable[[torch.Tensor, torch.Tensor], torch.Tensor]] = {
    "SUM": torch.add,
    "AVG": torch.add,
    "PREMUL_SUM": torch.add,
    "PRODUCT": torch.mul,
    "MIN": torch.minimum,
    "MAX": torch.maximum,
    "BAND": torch.bitwise_and,
    "BOR": torch.bitwise_or,
    "BXOR": torch.bitwise_xor,
}


def check_operation(operation: Any, dtype: torch.dtype) -> None:
    name, is_exact = operation.op.name, not (dtype.is_floating_point or dtype.is_complex)
    if (name in ("AVG", "PREMUL_SUM") and is_exact) or (name.startswith("B") and not is_exact):
        raise TypeError(f"ReduceOp.{name} cannot reduce tensors of {dtype}.")


def carry_out(all_routes: Sequence[Route], operations: Sequence[Any]) -> None:
    """Terms are combined in the order of the group. ``operations`` has each rank's ``ReduceOp``."""
    # A source may be a target too, so nothing is written until all has been read.
    results = [_combined(route.sources, operations) for route in all_routes]
    for route, result in zip(all_routes, results, strict=True):
        for target in route.targets.values():
            # Like a backend, this writes to memory and leaves autograd's version counter alone.
            if target.is_sparse:
                target.copy_(result.coalesce())
            else:
                target.data.copy_(result.reshape(target.shape))


def _combined(sources: Mapping[int, torch.Tensor], operations: Sequence[Any]) -> torch.Tensor:
    first = next(iter(sources.values()))
    if operations[0] is None:
        return first.clone()
    name = operations[0].op.name
    terms = (
        (term * operations[rank].factor if name == "PREMUL_SUM" else term).to(first.device)
        for rank, term in sources.items()
    )
    total = reduce(lambda a, b: _COMBINE[name](a, b if b.is_sparse else b.reshape(a.shape)), terms)
    return total / len(sources) if name == "AVG" else total.clone()
