"""The two runs, forward and backward. They start from the same values and generators."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.utils.weak import WeakIdKeyDictionary

from globaltensor._nn.trees import leaves, map_tensors
from globaltensor._state import fingerprints
from globaltensor._state.state import from_whole
from globaltensor._state.wrapper import wrap
from globaltensor._tensor.mode_state import innermost
from globaltensor._tensor.tensor import GlobalTensor
from globaltensor._tools.checking.copies import same_on_all_ranks, share
from globaltensor._tools.checking.sources import Source, Sources
from globaltensor._tools.plain import (
    CallId,
    Interceptor,
    PlainRun,
    Whole,
    as_whole,
    layout_of,
)
from globaltensor._torch_private import in_backward, without_torch_function
from globaltensor._values.arguments import operands, tensors_in
from globaltensor._values.layout import Layout
from globaltensor._world import current
from globaltensor._world.rank_state import generators_kept

Tensors = dict[int, torch.Tensor]  # by the identity of a source's tensor


@dataclass
class Outcome:
    """What the plain run gave."""

    finals: Mapping[int, torch.Tensor]
    data_fingerprints: dict[int, int]
    used: set[int]
    outputs: dict[str, torch.Tensor] = field(default_factory=dict)
    gradients: Tensors = field(default_factory=dict)
    # Why backward was not run, if it was not.
    no_backward: str = ""

    def was_written(self, source: Source) -> bool:
        key = id(source.tensor)
        return fingerprints.of_data(self.finals[key]) != self.data_fingerprints[key]


class ParallelRun(Interceptor):
    """Runs the code as it is, on twins, and notes what the plain run and the report will need."""

    def __init__(self, sources: Sources) -> None:
        super().__init__()
        self._sources = sources
        self._own = WeakIdKeyDictionary()
        self.layouts: dict[CallId, list[Layout | None]] = {}
        self.trusted: dict[tuple[str, CallId], int] = {}
        self.outputs: dict[str, torch.Tensor] = {}
        self.opaque: list[str] = []
        self.seeds: dict[str, torch.Tensor] = {}
        self.gradients: Tensors = {}
        self._names: dict[int, str] = {}

    def complete(self, function: Callable[..., Any], inputs: Sequence[Any]) -> None:
        with generators_kept(), self._sources.swapped(self.stand_in):
            self.outputs, self.opaque = _outputs(self, function, inputs)
            outputs = self.outputs
            same_on_all_ranks("return the same values", _described(outputs))
            if not outputs:
                raise ValueError("check has nothing to compare: return a tensor or a number.")
            with without_torch_function():
                pairs = self._seeded(outputs)
            twins = {id(x.tensor): (x.twin, x.tensor) for x in self._sources if x.twin.is_leaf}
            self.gradients = _gradients(self, pairs, twins)

    def stand_in(self, tensor: torch.Tensor) -> torch.Tensor:
        source = self._sources.find(tensor)
        if source is None:
            with without_torch_function():
                matters = type(tensor) is GlobalTensor or (tensor.requires_grad and tensor.is_leaf)
            if tensor in self._own or in_backward() or not matters:
                return tensor
            name = f"tensor {sum(not x.is_named for x in self._sources) + 1} {tuple(tensor.shape)}"
            source = self._sources.add(Source(name, tensor, is_named=False))
        twin = source.twin
        self._own[twin], self._names[id(twin)] = True, source.name
        return twin

    def handle(self, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        call_id = self.call_id(func)
        if innermost.mode.layout:
            self._note_trusted(call_id, operands(args, kwargs))
        result = func(*args, **kwargs)
        if tensors := tensors_in([result]):
            self.layouts[call_id] = [layout_of(tensor) for tensor in tensors]
            self._own.update((tensor, True) for tensor in tensors)
        return result

    def _note_trusted(self, call_id: CallId, tensors: Sequence[torch.Tensor]) -> None:
        layout = next(filter(None, map(layout_of, tensors)), None)
        if layout is None or current.current_world().rank not in layout.ranks:
            return
        for index, tensor in enumerate(tensors):
            if not isinstance(tensor, GlobalTensor):
                line = Path(call_id.line).name
                name = self._names.get(id(tensor), f"local operand of {call_id.function} at {line}")
                with without_torch_function():
                    fingerprint = fingerprints.combine(*tensor.shape, fingerprints.of_data(tensor))
                self.trusted[name, call_id._replace(line=line, detail=index)] = fingerprint

    def _seeded(self, outputs: dict[str, torch.Tensor]) -> list[tuple[torch.Tensor, torch.Tensor]]:
        """Return each output that has a gradient with this rank's part of the upstream one."""
        world, generator, pairs = current.current_world(), torch.Generator().manual_seed(0), []
        everyone = share(tuple(tuple(output.shape) for output in outputs.values()))
        for at, (name, output) in enumerate(outputs.items()):
            if not (output.is_floating_point() or output.is_complex()):
                continue
            first = next((rank for rank, own in enumerate(everyone) if 0 not in own[at]), 0)
            seed = self.seeds[name] = _upstream(everyone[first][at], output.dtype, generator)
            if layout := layout_of(output):
                seed = wrap(
                    GlobalTensor,
                    from_whole(seed.clone(), layout.inherited_by(seed.ndim), world, at),
                )
            else:  # the copies of a local output count once
                seed = seed.to(output.device) if world.rank == first else torch.zeros_like(output)
            if output.requires_grad:
                pairs.append((output, seed))
        return pairs


class _PlainRun(PlainRun):
    def __init__(
        self, wholes: dict[int, Whole], layouts: dict[CallId, list[Layout | None]]
    ) -> None:
        super().__init__("cpu")
        self._wholes, self._layouts = wholes, layouts
        self._keys = {id(whole): key for key, whole in wholes.items()}
        self.used: set[int] = set()

    def stand_in(self, tensor: torch.Tensor) -> torch.Tensor:
        tensor = self._wholes.get(id(tensor), tensor)
        if id(tensor) in self._keys:
            self.used.add(self._keys[id(tensor)])
        if isinstance(tensor, GlobalTensor):
            raise RuntimeError(
                "The plain run uses a global tensor that the parallel run does not. Pass it as an "
                "input. If the parallel run made and kept it, as an optimizer or a cache does, "
                "check the code without that state."
            )
        return tensor

    def call(self, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """Results claim the layouts that they had in the parallel run, or else an operand's."""
        known, given = self._layouts.get(self.call_id(func), []), operands(args, kwargs)
        guess = next(filter(None, map(layout_of, given)), None if given else self._mode_layout)
        result = func(*args, **kwargs)
        for at, tensor in enumerate(tensors_in([result])):
            if type(tensor) is torch.Tensor and all(tensor is not x for x in given):
                as_whole(tensor, known[at] if at < len(known) else guess)
        return result


def run_plain(
    function: Callable[..., Any],
    inputs: Sequence[Any],
    groups: Sequence[Sources],
    wholes: dict[int, Whole],
    parallel: ParallelRun,
) -> Outcome:
    """Only rank 0's run counts. All ranks make it, in case the code calls torch.distributed."""
    run = _PlainRun(wholes, parallel.layouts)
    with without_torch_function():
        data_fingerprints = {key: fingerprints.of_data(whole) for key, whole in wholes.items()}
    outcome, error = Outcome(wholes, data_fingerprints, run.used), None
    try:
        with ExitStack() as stack:
            stack.enter_context(generators_kept())
            stack.enter_context(_alone())
            for sources in groups:
                stack.enter_context(sources.swapped(lambda x: wholes.get(id(x), x)))
            outcome.outputs, _ = _outputs(run, function, inputs)
            seeds = parallel.seeds
            outputs = {k: x for k, x in outcome.outputs.items() if k in seeds}
            pairs = [(x, seeds[k].to(x.dtype)) for k, x in outputs.items() if x.requires_grad]
            if [x.shape for x in outputs.values()] != [seeds[k].shape for k in outputs]:
                outcome.no_backward = "the outputs have other shapes"
            elif not pairs:
                outcome.no_backward = "the plain run is not differentiable"
            else:
                twins = {id(x.tensor): (wholes[id(x.tensor)], x.tensor) for x in chain(*groups)}
                outcome.gradients = _gradients(run, pairs, twins)
    except Exception as caught:
        error = caught
    if text := share(error and f"{type(error).__name__}: {error}")[0]:
        raise RuntimeError(
            f"The parallel run succeeded, but the plain run raised {text}\n"
            "If the code only works on pieces, pass the plain version as reference=."
        ) from error
    return outcome


def _outputs(
    run: Interceptor, function: Callable[..., Any], inputs: Sequence[Any]
) -> tuple[dict[str, torch.Tensor], list[str]]:
    """Return the results that can be compared, and the names of those that cannot."""
    result = run.run(function, *map_tensors(lambda x, _: run.stand_in(x), inputs, ""))
    outputs, opaque = {}, []
    for name, leaf in leaves(result, "output"):
        if isinstance(leaf, torch.Tensor):
            outputs[name] = run.stand_in(leaf)
        elif isinstance(leaf, int | float | complex | np.ndarray | np.number):
            with without_torch_function():
                outputs[name] = torch.tensor(leaf)
        elif not isinstance(leaf, str | None):
            opaque.append(name)
    return outputs, opaque


def _described(outputs: dict[str, torch.Tensor]) -> list[str]:
    return [f"{name} ({layout_of(x) or 'local'}, {x.dtype})" for name, x in outputs.items()]


def _gradients(
    run: Interceptor,
    pairs: Sequence[tuple[torch.Tensor, torch.Tensor]],
    twins: Mapping[int, tuple[torch.Tensor, torch.Tensor]],
) -> Tensors:
    """``autograd.grad`` leaves ``.grad`` alone."""
    # Function.apply is hidden from modes, so some of the gradient may reach the original.
    targets = [(key, x) for key, pair in twins.items() for x in pair if x.requires_grad]
    if not pairs or not targets:
        return {}
    outputs, seeds = zip(*pairs, strict=True)
    found = run.gradients_of(outputs, [x for _, x in targets], seeds)
    gradients: Tensors = {}
    for (key, _), gradient in zip(targets, found, strict=True):
        if gradient is not None:
            gradient = gradient.to_dense() if gradient.is_sparse else gradient
            gradients[key] = gradients[key] + gradient if key in gradients else gradient
    return gradients


def _upstream(shape: Sequence[int], dtype: torch.dtype, generator: torch.Generator) -> torch.Tensor:
    """Odd sixteenths are never zero, and exact in every dtype."""
    parts = (2 * torch.randint(-16, 16, (2, *shape), generator=generator, device="cpu") + 1) / 16
    return (torch.complex(*parts.double()) if dtype.is_complex else parts[0]).to(dtype)


@contextmanager
def _alone() -> Iterator[None]:
    """Make the calling rank the only one, so that code sees rank 0 of 1 and cannot communicate."""
    world, current.this_thread.world = current.this_thread.world, current._ALONE
    try:
        yield
    finally:
        current.this_thread.world = world
