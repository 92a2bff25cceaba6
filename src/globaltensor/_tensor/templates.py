"""Factories that take after a tensor or a class: ``*_like``, ``new_*`` and ``Tensor(...)``."""

from collections.abc import Callable, Sequence
from numbers import Integral
from typing import Any, NamedTuple

import torch

from globaltensor._state.wrapper import Wrapper
from globaltensor._tensor.calls import adopt
from globaltensor._tensor.creation import (
    Options,
    PieceMaker,
    copy_of,
    filled,
    made_global,
    uninitialised,
)
from globaltensor._tensor.mode_state import innermost
from globaltensor._torch_private import without_torch_function
from globaltensor._values.arguments import operands
from globaltensor._values.layout import Layout


class _Request(NamedTuple):
    """The options of a call, with the layout that it asks for or is given by default."""

    options: Options
    placement: Any
    sbp: Any
    is_default_sbp: bool

    @classmethod
    def of(cls, given: Options, default: Layout | None) -> "_Request":
        options = dict(given)
        placement, sbp = options.pop("placement", None), options.pop("sbp", None)
        if default is None:
            return cls(options, placement, sbp, False)
        if placement is None and (device := options.pop("device", None)) is not None:
            default = default.with_type(torch.device(device).type)
        placement = default.placement if placement is None else placement
        return cls(options, placement, default.sbp if sbp is None else sbp, sbp is None)

    def made(
        self, cls: type[Wrapper], make: Any, args: Sequence[Any], piece_of: PieceMaker | None = None
    ) -> Any:
        options, placement, sbp, is_default_sbp = self
        return made_global(cls, make, args, options, placement, sbp, piece_of, is_default_sbp)


def made_like(
    cls: type[Wrapper], function: Any, template: Any, args: Sequence[Any], options: Options
) -> Any:
    """Call one of torch's ``*_like`` or ``new_*``, with ``placement`` and ``sbp`` as options."""
    needs_other_layout = _names_layout(options) or (_by_mode() and not _layout_of(template))
    if not needs_other_layout or not torch.is_tensor(template):
        return _by_torch(cls, function, template, args, options)
    request = _Request.of(options, _layout_of(template) or _by_mode())
    with without_torch_function():
        geometry = template.shape, template.stride()
        outline = torch.empty_strided(*geometry, dtype=template.dtype, device="meta")
    piece_of = _piece_maker(function.__name__, args, options)
    return request.made(cls, function, (outline, *args), piece_of)


def new_tensor(cls: type[Wrapper], template: torch.Tensor, data: Any, options: Options) -> Any:
    if not (isinstance(template, Wrapper) or _names_layout(options) or _by_mode()):
        return _by_torch(cls, torch.Tensor.new_tensor, template, [data], options)
    request = _Request.of({"dtype": template.dtype, **options}, _layout_of(template) or _by_mode())
    return request.made(cls, copy_of, [data])


def call_tensor_class(
    cls: type[Wrapper],
    make_local: Callable[..., Any],
    dtype: torch.dtype | None,
    args: Sequence[Any],
    options: Options,
) -> Any:
    """Serve ``Tensor(...)``, or ``FloatTensor(...)`` and its kin, which have a ``dtype``."""
    given: Any = args[0] if len(args) == 1 else None
    is_tensor = isinstance(given, torch.Tensor)
    request = _Request.of(options, None if is_tensor else _by_mode())
    if request.placement is None and request.sbp is None:
        if not is_tensor or request.options:
            return make_local(*args, **request.options)
        cast = given.to(dtype or given.dtype)
        return cast.view_as(cast) if isinstance(cast, Wrapper) else make_local(cast)
    if "dtype" in options:
        raise TypeError("A tensor's class takes no dtype. Use tensor(data, dtype=...) or empty.")
    request.options["dtype"] = dtype or torch.get_default_dtype()
    if is_tensor:
        piece = adopt(cls._local_class, given.detach().to(**request.options), [])
        return piece.to_global(request.placement, request.sbp, copy=True)
    if isinstance(given, torch.Size) or all(isinstance(size, Integral) for size in args):
        return request.made(cls, torch.empty, args or [0], uninitialised)
    if len(args) > 1:
        raise TypeError("A tensor's class takes sizes, or one argument with the data.")
    return request.made(cls, copy_of, args)


def _by_torch(
    cls: type[Wrapper], function: Any, template: Any, args: Sequence[Any], options: Options
) -> Any:
    others = _Request.of(options, None).options
    return adopt(
        cls._local_class, function(template, *args, **others), operands([template], others)
    )


def _names_layout(options: Options) -> bool:
    return options.get("placement") is not None or options.get("sbp") is not None


def _layout_of(template: Any) -> Layout | None:
    """The tensors of a plain run answer too, though they are not of the global class."""
    is_global = getattr(template, "is_global", False) is True
    return Layout(template.placement, template.sbp).summed() if is_global else None


def _by_mode() -> Layout | None:
    return innermost.mode.layout if innermost.mode.covers_local_templates else None


def _piece_maker(name: str, args: Sequence[Any], options: Options) -> PieceMaker | None:
    """Random numbers have none, as they are drawn whole."""
    match name.removeprefix("new_").removesuffix("_like"):
        case "empty":
            return uninitialised
        case "zeros":
            return filled(0)
        case "ones":
            return filled(1)
        case "full":  # without a value, torch raises before it comes to a piece
            return filled(options.get("fill_value", args[-1] if args else 0))
    return None
