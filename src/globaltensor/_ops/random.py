"""Random numbers that do not depend on the layout: all ranks draw what rank 0 would draw alone."""

import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch

from globaltensor._torch_private import Operator, schema
from globaltensor._world.current import current_world
from globaltensor._world.interface import Intent

# The arguments in which a backward kernel gets the state of its forward's generator.
SEEDS = "philox_seed", "philox_offset"


def may_draw(op: Operator) -> bool:
    """The backward of fused attention counts too, as it draws its dropout again from a seed."""
    is_tagged = torch.Tag.nondeterministic_seeded in op.tags
    return is_tagged or any(argument.name in SEEDS for argument in schema(op).arguments)


def does_draw(op: Operator, arguments: dict[str, Any]) -> bool:
    switches = ("dropout_p", "dropout", "train", "training")
    return may_draw(op) and not any(arguments.get(name) == 0 for name in switches)


def reads_only_shape(op: Operator) -> bool:
    """Return whether a random operator ignores the values of its first operand."""
    name = schema(op).name
    fills = name.endswith(("_like", "_")) and not name.startswith(("rrelu", "_"))
    return fills or op is torch.ops.aten.bernoulli.p


@contextmanager
def drawing_alike(
    intent: Intent, ranks: Sequence[int], device: torch.device, generator: torch.Generator | None
) -> Iterator[int]:
    """Give the generator the state that it has on rank 0, and yield a fingerprint of that state.

    The body must not communicate, as simulated ranks may share one generator.
    """
    if device.type == "meta":
        yield 0
        return
    world, generator = current_world(), generator or _default_generator(device)
    # Those who hold the result learn of a mistake at once.
    if world.rank in ranks and len(ranks) > 1:
        world.share(intent, None, tuple(sorted(ranks)))
    first = world.announce(intent, b"" if world.rank else _state_of(generator))
    own = _state_of(generator)
    if own != first:
        _set_state(generator, first)
    try:
        yield zlib.crc32(first)
    finally:
        # A rank that was seeded apart keeps its own stream for its local tensors.
        if own != first:
            _set_state(generator, own)


def _state_of(generator: torch.Generator) -> bytes:
    return generator.get_state().numpy().tobytes()


def _set_state(generator: torch.Generator, state: bytes) -> None:
    generator.set_state(torch.frombuffer(bytearray(state), dtype=torch.uint8))


def _default_generator(device: torch.device) -> torch.Generator:
    if device.type == "cpu":
        return torch.default_generator
    torch.cuda.init()
    return torch.cuda.default_generators[device.index]
