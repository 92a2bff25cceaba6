"""The class of local tensors, and its subclass for global ones."""

from collections.abc import Callable
from copy import deepcopy
from functools import partial
from typing import Any, NoReturn, Self

import numpy.typing as npt
import torch

from globaltensor._naming import public
from globaltensor._ops.dispatch import dispatch
from globaltensor._state.ledger import ledger_of
from globaltensor._state.state import Cause
from globaltensor._state.wrapper import Wrapper, rebind, state_of, wrap
from globaltensor._tensor import (
    calls,
    checkpoint_hooks,
    conversions,
    identity,
    printing,
    requests,
    templates,
)
from globaltensor._tensor.adoption import as_global_if_agreed
from globaltensor._tensor.interception import seen_by_modes
from globaltensor._torch_private import (
    PARAMETER_MARK,
    bypass_torch_function_for_hooks,
    without_subclass_functions,
    without_torch_function,
)
from globaltensor._values.arguments import tensors_in
from globaltensor._values.layout import SbpArgument
from globaltensor._values.placement import Placement
from globaltensor._values.sbp import Sbp

_TO_COMPUTE = "Use to_local() for this rank's piece, or numpy() for the whole value."
_TO_SAVE = (
    "To save a model, call state = globaltensor.full_state_dict(model) on every rank, and then "
    "save that on rank 0, as in model.save_pretrained(folder, state_dict=state)."
)


def _new(name: str, summary: str) -> Callable[..., "Tensor"]:
    """Return a method that is torch's, but for ``placement`` and ``sbp``."""
    function = getattr(torch.Tensor, name)

    def method(
        x: torch.Tensor,
        *args: Any,
        placement: Placement | None = None,
        sbp: SbpArgument | None = None,
        **options: Any,
    ) -> "Tensor":
        args = args if args or "size" in options else (x.shape,)
        options |= {"placement": placement, "sbp": sbp}
        return templates.made_like(GlobalTensor, function, x, args, options)  # type: ignore[no-any-return]

    method.__doc__ = summary
    return public(f"globaltensor.{name}")(method)


@public("globaltensor.new_tensor")
def _new_tensor(
    x: torch.Tensor,
    data: Any,
    *,
    placement: Placement | None = None,
    sbp: SbpArgument | None = None,
    **options: Any,
) -> "Tensor":
    """Return a copy of some data with the dtype of ``x``."""
    options |= {"placement": placement, "sbp": sbp}
    return templates.new_tensor(GlobalTensor, x, data, options)  # type: ignore[no-any-return]


@public("globaltensor.Tensor")
class Tensor(torch.Tensor):
    """A ``torch.Tensor`` that is either local to one rank or global over a placement."""

    def __new__(cls, *args: Any, **options: Any) -> Self:
        local = partial(super().__new__, cls)
        if cls is not Tensor:  # a global tensor could not be of the user's subclass
            return local(*args, **options)
        return templates.call_tensor_class(GlobalTensor, local, None, args, options)  # type: ignore[no-any-return]

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return calls.call_on_local(GlobalTensor, func, types, args, kwargs or {})

    @property
    def is_global(self) -> bool:
        """Whether this is a global tensor."""
        return isinstance(self, GlobalTensor)

    @property
    def is_local(self) -> bool:
        """Whether this is a local tensor."""
        return not self.is_global

    @property
    def is_eager(self) -> bool:
        """Always true, as there is no graph mode."""
        return True

    @property
    def is_lazy(self) -> bool:
        """Always false, as there is no graph mode."""
        return False

    @property
    def placement(self) -> Placement:
        """The ranks that hold this global tensor."""
        return _as_global(self, "placement")._state.spec.layout.placement

    @property
    def sbp(self) -> tuple[Sbp, ...]:
        """How this global tensor is laid out along each axis of its placement."""
        return _as_global(self, "sbp")._state.spec.layout.sbp

    @property
    def device(self) -> torch.device:  # type: ignore[override]
        """The device of this local tensor, or of the calling rank's piece of a global one."""
        with without_subclass_functions():
            return super().device

    def to_global(
        self,
        placement: Placement | None = None,
        sbp: SbpArgument | None = None,
        *,
        grad_sbp: SbpArgument | None = None,
        check_meta: bool | None = None,
        copy: bool = False,
    ) -> "Tensor":
        """Lay this tensor out on ``placement`` as ``sbp`` describes."""
        return to_global(self, placement, sbp, grad_sbp, check_meta, copy)

    def local_to_global(
        self,
        placement: Placement | None = None,
        sbp: SbpArgument | None = None,
        *,
        check_meta: bool = True,
        copy: bool = False,
    ) -> "Tensor":
        """Make a global tensor whose pieces are the ranks' local tensors."""
        if self.is_global:
            raise RuntimeError("This tensor is global already. Use to_global or global_to_global.")
        return to_global(self, placement, sbp, None, check_meta, copy)

    def global_to_global(
        self,
        placement: Placement | None = None,
        sbp: SbpArgument | None = None,
        *,
        grad_sbp: SbpArgument | None = None,
        check_meta: bool = False,
        copy: bool = False,
    ) -> "Tensor":
        """Return the same value under another placement or SBP."""
        tensor = _as_global(self, "global_to_global")
        return to_global(tensor, placement, sbp, grad_sbp, check_meta, copy)

    def to_local(self, *, copy: bool = False) -> "Tensor":
        """Return the calling rank's piece of this global tensor."""
        return to_local(_as_global(self, "to_local"), copy)

    def to_consistent(self, *args: Any, **kwargs: Any) -> NoReturn:
        """Raise an error that points to ``to_global``, which replaced this method."""
        raise RuntimeError(
            "to_consistent has been removed. Use to_global, with the same arguments."
        )

    def global_id(self) -> int:
        """Return a number that stands for this global tensor on every rank."""
        return identity.global_id(_as_global(self, "global_id"))

    def check_meta_consistency(self) -> None:
        """Raise unless this global tensor has the same dtype, shape and layout on every rank."""
        identity.check_meta_consistency(_as_global(self, "check_meta_consistency"))

    new_empty = _new("new_empty", "Return an uninitialised tensor with the dtype of ``x``.")
    new_zeros = _new("new_zeros", "Return a tensor of zeros with the dtype of ``x``.")
    new_ones = _new("new_ones", "Return a tensor of ones with the dtype of ``x``.")
    new_full = _new("new_full", "Return a tensor of one value with the dtype of ``x``.")
    new_tensor = _new_tensor  # type: ignore[assignment]

    def numpy(self, *, force: bool = False) -> npt.NDArray[Any]:
        """Return the whole value as a NumPy array."""
        return self._whole("numpy").numpy(force=True)

    def __array_wrap__(
        self, array: npt.NDArray[Any], context: Any = None, return_scalar: bool = False
    ) -> torch.Tensor:
        """NumPy has computed ``array`` from this tensor, as it does for ``tensor * ndarray``."""
        with without_torch_function():
            tensors = tensors_in(context[1]) if context else [self]
            if array.dtype.kind in "fc" and any(map(conversions.needs_grad, tensors)):
                raise RuntimeError(
                    "NumPy cannot compute with a local or global tensor that requires a gradient, "
                    "as autograd would not see it. Make the array a tensor, or detach() the tensor."
                )
            result: torch.Tensor = super().__array_wrap__(array)
            if isinstance(self, GlobalTensor):
                return as_global_if_agreed(GlobalTensor, result, self.placement, "a NumPy result")
            return result.as_subclass(Tensor)

    def tolist(self) -> Any:
        """Return the whole value as nested lists of Python numbers."""
        return self._whole("tolist").tolist()

    def item(self) -> Any:
        """Return the value of a tensor with one element as a Python number."""
        return super().item()

    def __repr__(self) -> str:  # type: ignore[override]
        """Return the whole value as text, with the layout if there is one."""
        return printing.describe(self)

    def __format__(self, format_spec: str) -> str:
        if self.ndim == 0 and not self.is_meta:
            return format(self.item(), format_spec)
        return object.__format__(self, format_spec)

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        if not self.is_leaf:
            raise RuntimeError("Only leaves of the graph can be deep-copied. Use clone() instead.")
        alias = self.detach()
        with without_torch_function():
            # Torch's own deepcopy of the data keeps tensors that share memory together.
            if isinstance(alias, GlobalTensor):
                twin: Any = wrap(GlobalTensor, deepcopy(state_of(alias), memo))
            else:
                twin = deepcopy(alias.detach(), memo)
                twin.__class__ = type(alias)
        memo[id(self)] = twin.requires_grad_(self.requires_grad)
        twin.grad = deepcopy(self.grad, memo)
        for name, value in vars(self).items():
            setattr(twin, name, deepcopy(value, memo))
        return twin  # type: ignore[no-any-return]

    def __get_tensor_shard__(self, index: object) -> torch.Tensor:
        """A distributed checkpoint pickles what it gets, and must open without this package."""
        with without_torch_function():
            return self.detach()

    @seen_by_modes
    def _whole(self, action: str) -> torch.Tensor:
        with without_torch_function():
            if isinstance(self, GlobalTensor):
                return state_of(self).gather(Cause(action))
            return self.detach()


def _needs_one_buffer(name: str, way_out: str) -> Callable[..., NoReturn]:
    def refuse(*args: Any, **kwargs: Any) -> NoReturn:
        raise RuntimeError(
            f"{name} needs a tensor's memory, but a global tensor's is spread over ranks. {way_out}"
        )

    return refuse


def _reads_number(name: str) -> Callable[[Tensor], Any]:
    """``torch.tensor([x, y])`` calls these methods with dispatch turned off."""

    def read(tensor: Tensor) -> Any:
        if tensor.numel() != 1:
            return getattr(super(GlobalTensor, tensor), name)()  # raises
        return getattr(tensor._whole("item"), name)()

    return read


class GlobalTensor(Wrapper, Tensor):
    """The class of global tensors. Every call on one passes through these two hooks of torch's."""

    __torch_function__ = classmethod(calls.call_on_global)
    __torch_dispatch__ = classmethod(dispatch)  # type: ignore[assignment]
    _local_class = Tensor

    __create_write_items__ = checkpoint_hooks.plan_writes
    __create_chunk_list__ = checkpoint_hooks.plan_reads
    __get_tensor_shard__ = checkpoint_hooks.piece_for_checkpoint

    @property
    def data(self) -> torch.Tensor:
        return super().data

    @data.setter
    def data(self, value: torch.Tensor) -> None:
        if not isinstance(value, GlobalTensor):
            raise RuntimeError("The data of a global tensor must be global. Use to_global.")
        rebind(self, state_of(value), value)
        if isinstance(self, torch.nn.Parameter):
            ledger_of(self._state.world).enter_parameter(self._state)

    def __reduce_ex__(self, protocol: Any) -> NoReturn:
        raise RuntimeError(
            "A global tensor cannot be pickled by one rank. Use globaltensor.save(obj, path, "
            "global_dst_rank=0) for the whole value, or to_local() for this rank's piece."
        )

    def __copy__(self) -> Self:
        twin = self.detach().requires_grad_(self.requires_grad)
        vars(twin).update(vars(self))
        return twin  # type: ignore[return-value]

    def data_ptr(self) -> int:
        return self._state.piece.data_ptr()


def _mark_as_weight(tensor: GlobalTensor, is_parameter: bool) -> None:
    vars(tensor)[PARAMETER_MARK] = is_parameter
    tensor._state = tensor._state.alias(tensor._state.spec.as_weight())
    ledger_of(tensor._state.world).enter_parameter(tensor._state)


setattr(
    GlobalTensor,
    PARAMETER_MARK,
    property(lambda x: vars(x).get(PARAMETER_MARK, False), _mark_as_weight),
)
for _name in ("__dlpack__", "apply_", "map_", "map2_", "share_memory_"):
    setattr(GlobalTensor, _name, _needs_one_buffer(_name, _TO_COMPUTE))
for _name in ("storage", "untyped_storage"):  # which is what libraries ask for when they save
    setattr(GlobalTensor, _name, _needs_one_buffer(_name, _TO_SAVE))
for _name in ("__bool__", "__complex__", "__float__", "__index__", "__int__"):
    setattr(GlobalTensor, _name, _reads_number(_name))

bypass_torch_function_for_hooks(GlobalTensor)
torch.serialization.add_safe_globals([Tensor])


@seen_by_modes
def to_global(
    tensor: torch.Tensor,
    placement: Any,
    sbp: Any,
    grad_sbp: Any = None,
    check_meta: bool | None = None,
    copy: bool = False,
    label: str = "",
) -> GlobalTensor:
    """``label`` names the tensor within a module or container, so that ranks cannot mix them up."""
    with without_torch_function():
        if isinstance(tensor, GlobalTensor):
            return requests.global_to_global(
                tensor, placement, sbp, grad_sbp, bool(check_meta), copy
            )
        checks = check_meta is None or check_meta
        return requests.local_to_global(GlobalTensor, tensor, placement, sbp, checks, copy, label)


@seen_by_modes
def to_local(tensor: GlobalTensor, copy: bool = False) -> Tensor:
    with without_torch_function():
        if tensor._state.world.is_over:
            piece = tensor._state.read()
            return (piece.clone() if copy else piece).as_subclass(Tensor)
        return conversions.to_piece(tensor, copy)  # type: ignore[no-any-return]


def _as_global(tensor: Tensor, attribute: str) -> GlobalTensor:
    if not isinstance(tensor, GlobalTensor):
        raise RuntimeError(
            f"Only a global tensor has {attribute}, and this one is local. "
            "Make it global with to_global(placement, sbp)."
        )
    return tensor
