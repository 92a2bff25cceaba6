"""Every private torch API that the package uses, so that an upgrade has one file to check."""

import sys
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from copy import copy
from datetime import timedelta
from functools import cache, partial
from importlib import import_module
from typing import Any, NamedTuple, TypeVar

import torch
import torch._decomp
import torch._functorch.pyfunctorch
import torch.utils._device
import torch.utils._python_dispatch

_Subclass = TypeVar("_Subclass", bound=torch.Tensor)
_Function = TypeVar("_Function", bound=Callable[..., Any])
_COMPOSITE = torch._C.DispatchKey.CompositeImplicitAutograd

_library = torch.library.Library("globaltensor", "FRAGMENT")
_aten_library = torch.library.Library("aten", "IMPL")
_fallbacks = torch.library.Library("_", "IMPL")

Operator = torch._ops.OpOverload
# All overloads of one name.
Packet = torch._ops.OpOverloadPacket
CustomOperator = torch._library.custom_ops.CustomOpDef
# Where torch keeps the functions and methods that it generates for its operators.
BINDINGS = torch._C._VariableFunctions, torch._C.TensorBase, torch._C._nn
no_torch_function = torch._C._disabled_torch_function_impl
without_torch_function = torch._C.DisableTorchFunction
without_subclass_functions = torch._C.DisableTorchFunctionSubclass
make_wrapper = torch.Tensor._make_wrapper_subclass
forbid_data_pointer = torch._C._set_throw_on_mutable_data_ptr
has_storage = torch._C._has_storage
share_storage = torch._functionalize_unsafe_set
device_constructors = torch.utils._device._device_constructors
pack_padded_sequence = torch._pack_padded_sequence
flatten_weights_for_cudnn = torch._cudnn_rnn_flatten_weight
# What Module.to asks before it assigns to a parameter's data.
SHALLOW_COPY_TEST = torch._has_compatible_shallow_copy_type.__name__
safe_softmax = torch.ops.aten._safe_softmax
# Reading it must not turn the user's own tensor into one of ours.
base_getter = torch.Tensor._base.__get__  # type: ignore[union-attr]


class DispatchMode(torch.utils._python_dispatch.TorchDispatchMode):
    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # or torch would import its compiler, which takes seconds

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True  # or torch.compile would give up for good on what it meets under this mode


@contextmanager
def dispatching_to(mode: DispatchMode) -> Iterator[None]:
    """Unlike the mode's own block, this one may end before that of a later mode."""
    torch._C._push_on_torch_dispatch_stack(mode)
    try:
        yield
    finally:
        count = torch._C._len_torch_dispatch_stack()
        for each in [torch._C._pop_torch_dispatch_stack(None) for _ in range(count)][::-1]:
            if each is not mode:
                torch._C._push_on_torch_dispatch_stack(each)


class Argument(NamedTuple):
    name: str
    default: Any
    takes_tensors: bool
    takes_number: bool
    is_written: bool


class Schema(NamedTuple):
    name: str
    overload: str
    arguments: tuple[Argument, ...]
    returns_tensors: bool
    # For each result, the name of the written argument that it is, if it is one.
    returned_arguments: tuple[str | None, ...]
    is_view: bool


@cache
def schema(op: Operator) -> Schema:
    """Return what the declaration of an operator says."""
    declared = op._schema
    arguments, written = [], {}
    for argument in declared.arguments:
        kind, alias = str(argument.type), argument.alias_info
        if alias and alias.is_write:
            written[frozenset(alias.before_set)] = argument.name
        takes_number = "number" in kind or "Tensor" in kind
        is_written = bool(alias and alias.is_write)
        arguments.append(
            Argument(
                argument.name, argument.default_value, "Tensor" in kind, takes_number, is_written
            )
        )
    aliases = [result.alias_info for result in declared.returns]
    return Schema(
        declared.name.partition("::")[2],
        declared.overload_name or "default",
        tuple(arguments),
        all("Tensor" in str(result.type) for result in declared.returns),
        tuple(written.get(frozenset(alias.before_set)) if alias else None for alias in aliases),
        any(alias and not alias.is_write for alias in aliases),
    )


def overloads(op: Operator | Packet | CustomOperator) -> list[Operator]:
    """Return those that the dispatcher knows, as some exist only in TorchScript."""
    if isinstance(op, CustomOperator):
        return [op._opoverload]
    found = [op] if isinstance(op, Operator) else [getattr(op, name) for name in op.overloads()]
    return [each for each in found if torch._C._dispatch_has_kernel(each.name())]


def define_operator(declaration: str, kernel: Callable[..., Any] | None = None) -> Operator:
    """Define an operator of this package."""
    name = _library.define(declaration)
    if kernel is not None:
        _library.impl(name, kernel, "CompositeExplicitAutograd")
    return getattr(torch.ops.globaltensor, name).default  # type: ignore[no-any-return]


def is_composite(op: Operator) -> bool:
    """Return whether torch defines ``op`` in terms of other operators."""
    return bool(torch._C._dispatch_has_kernel_for_dispatch_key(op.name(), _COMPOSITE))


def counts_own_writes(op: Operator) -> bool:
    """Return whether autograd learns of the operator's writes only from inside its kernel."""
    counted = torch._C._dispatch_has_kernel_for_dispatch_key(op.name(), "ADInplaceOrView")
    return not counted and (op.namespace != "aten" or schema(op).name.startswith("_foreach_"))


def run_composite(op: Operator, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    return op._op_dk(_COMPOSITE, *args, **kwargs)


@cache
def torch_decomposition(op: Operator) -> Callable[..., Any]:
    return torch._decomp.get_decompositions([op])[op]


@contextmanager
def applying_lazy_bits() -> Iterator[None]:
    """Inside ``__torch_dispatch__``, torch ignores a lazy conjugation or negation unless told."""
    keys, guard = torch._C.DispatchKey, torch._C._SetExcludeDispatchKeyGuard
    with guard(keys.Conjugate, False), guard(keys.Negative, False):
        yield


def set_lazy_bits(tensor: torch.Tensor, conj: bool, neg: bool) -> None:
    """Mark a tensor as conjugated or negated without touching its data."""
    torch._C._set_conj(tensor, conj)
    torch._C._set_neg(tensor, neg)


def set_data(tensor: torch.Tensor, source: torch.Tensor) -> None:
    """Give ``tensor`` the shape, dtype and storage of ``source``, as ``tensor.data = ...`` does."""
    torch._C.TensorBase.data.__set__(tensor, source)  # type: ignore[attr-defined]


def check_data_assignments(check: Callable[[torch.Tensor, torch.Tensor], None]) -> None:
    """Call ``check(x, y)`` before ``x.data = y`` if either has a ``__torch_dispatch__``.

    No hook of ``y`` sees that statement, but torch first asks this operator whether the two fit.
    """
    op = torch.ops.aten._has_compatible_shallow_copy_type.default

    def checked(target: torch.Tensor, source: torch.Tensor) -> Any:
        check(target, source)
        return run_composite(op, (target, source), {})

    _aten_library.impl(op, checked, "PythonTLSSnapshot")


def swap_contents(tensor: torch.Tensor, other: torch.Tensor) -> None:
    """Exchange all that torch knows of two tensors. Python's attributes stay where they are."""
    torch._C._swap_tensor_impl(tensor, other)
    tensor._backward_hooks = None  # they went with the grad_fn


def swap_memory(tensor: torch.Tensor, other: torch.Tensor) -> None:
    """Exchange the bytes behind two storages, for all their views. One of them must be empty."""
    tensor.untyped_storage()._swap_data_ptr_(other.untyped_storage())  # type: ignore[attr-defined]


def alias_versioned_with(
    data: torch.Tensor, versioned: torch.Tensor, cls: type[_Subclass]
) -> _Subclass:
    """Return a ``cls`` that aliases ``data``, and whose writes autograd counts with the other's."""
    if data.is_inference() or versioned.is_inference():
        versioned = data
    with torch._C._DisableTorchDispatch(), torch.inference_mode(data.is_inference()):
        alias = torch.Tensor._make_subclass(cls, versioned.detach())
        set_data(alias, data)
    return alias


_count_modes, _is_tracing = torch._C._len_torch_dispatch_stack, torch._C._is_tracing
_PROXY = torch._C._TorchDispatchModeKey.PROXY
in_transform = torch._C._are_functorch_transforms_active
outside_transforms = torch._functorch.pyfunctorch.temporarily_clear_interpreter_stack


def is_transformed(tensor: torch.Tensor) -> bool:
    """Return whether this is what a transform such as ``vmap`` has put around another tensor."""
    known = torch._C._functorch
    return known.is_functorch_wrapped_tensor(tensor) or known.is_legacy_batchedtensor(tensor)


def is_traced() -> bool:
    """Return whether ``make_fx`` or ``torch.jit.trace`` is recording the operators that run."""
    has_modes = _count_modes() > 0
    return (has_modes and torch._C._get_dispatch_mode(_PROXY) is not None) or _is_tracing()


def never_compiled(function: _Function) -> _Function:
    """Make torch.compile call this function, and all that it calls, as it is.

    torch.compiler.disable would import the compiler, which takes seconds, and add to each call.
    """
    frames: Any = torch._C._dynamo.eval_frame
    skip = frames._FrameAction.SKIP
    frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))
    function._torchdynamo_disable = True  # type: ignore[attr-defined]
    return function


# The attribute by which torch.nn.Parameter marks a tensor subclass.
PARAMETER_MARK = "_is_param"


def mark_as_parameter(tensor: torch.Tensor) -> None:
    """Make ``isinstance(tensor, torch.nn.Parameter)`` true of a tensor subclass."""
    setattr(tensor, PARAMETER_MARK, True)


def in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


def is_called_by_autograd() -> bool:
    """A call by the user's code has been through ``__torch_function__``, which turns itself off."""
    return torch._C._current_graph_task_id() != -1 and torch._C._is_torch_function_enabled()


def base_of(view: torch.Tensor) -> torch.Tensor | None:
    return view._base


def copy_write_permission(view: torch.Tensor, source: torch.Tensor) -> None:
    """Let autograd allow or refuse writes to ``view`` as it does for the view ``source``."""
    torch._C._autograd._set_creation_meta(view, torch._C._autograd._get_creation_meta(source))


def write_count(tensor: torch.Tensor) -> int:
    """Return how often autograd has seen the tensor written. It does not watch inference ones."""
    return 0 if tensor.is_inference() else tensor._version


@contextmanager
def hidden_from_profiler() -> Iterator[None]:
    """Keep torch's profiler from recording what the calling thread starts.

    Torch does not tell whether recording was on, so it is always on afterwards. Blocks do not nest.
    """
    torch._C._autograd._enable_record_function(False)
    try:
        yield
    finally:
        torch._C._autograd._enable_record_function(True)


@contextmanager
def without_cudnn() -> Iterator[None]:
    """Unlike ``torch.backends.cudnn.flags``, this leaves the other settings alone."""
    was_enabled = torch._C._get_cudnn_enabled()
    torch._C._set_cudnn_enabled(False)
    try:
        yield
    finally:
        torch._C._set_cudnn_enabled(was_enabled)


def in_one_batch(nccl_group: Any, start: Callable[[], object]) -> Any:
    """Return one handle for all the sends and receives that ``start`` begins."""
    nccl_group._start_coalescing()
    start()
    return nccl_group._end_coalescing()


def set_timeout(nccl_options: Any, timeout: timedelta) -> None:
    nccl_options._timeout = timeout


def is_profiling() -> bool:
    return torch._C._autograd._profiler_enabled()


def registered_tensors(module: torch.nn.Module) -> list[dict[str, Any]]:
    """Return the dicts that hold a module's own parameters and buffers, ties and None included."""
    return [module._parameters, module._buffers]


# The autograd node that backward is running, or None.
current_node = torch._C._current_autograd_node
# The frames of a module's call, which has it as `self`, and of a call into the autograd engine.
MODULE_CALL = torch.nn.Module._wrapped_call_impl.__code__
ENGINE_CALL = torch.autograd.graph._engine_run_backward.__code__


def backward_pass_number() -> int:
    return torch._C._current_graph_task_id()


def seeds_of_backward(engine_locals: dict[str, Any]) -> Sequence[torch.Tensor | None]:
    """Return the gradients from which backward starts, given the variables of an ENGINE_CALL."""
    return engine_locals["args"][0]  # type: ignore[no-any-return]


def node_number(node: Any) -> int:
    """Each thread numbers autograd nodes in the order in which it makes them."""
    return node._sequence_nr()  # type: ignore[no-any-return]


def newest_node_number() -> int:
    return torch._C._autograd._get_sequence_nr() - 1


def accumulated_leaf(node: Any) -> torch.Tensor | None:
    """Return the tensor whose ``grad`` this autograd node adds to, if it is such a node."""
    return node.variable if type(node) is torch._C._functions.AccumulateGrad else None  # type: ignore[attr-defined]


def wrap_backward(node: Any, change: Callable[[Sequence[Any]], Sequence[Any]]) -> None:
    """Pass the gradients through ``change`` on their way into a custom Function's backward."""
    own = node._get_user_fn()

    def backward(ctx: Any, *grads: Any) -> Any:
        if not getattr(ctx._forward_cls, "boxed_grads_call", False):
            return own(ctx, *change(grads))
        grads[0][:] = change(grads[0])
        return own(ctx, *grads)

    node._get_user_fn = lambda: backward


def bypass_torch_function_for_hooks(cls: type[torch.Tensor]) -> None:
    """Autograd resets a view's hooks while it holds a lock that most other calls would wait for."""

    def get(tensor: torch.Tensor) -> Any:
        with without_torch_function():
            return torch.Tensor._backward_hooks.__get__(tensor)  # type: ignore[union-attr]

    def set_(tensor: torch.Tensor, hooks: Any) -> None:
        with without_torch_function():
            torch.Tensor._backward_hooks.__set__(tensor, hooks)  # type: ignore[union-attr]

    cls._backward_hooks = property(get, set_)  # type: ignore[assignment]


def share_members(module: torch.nn.Module, source: torch.nn.Module) -> None:
    """Give ``module`` the very children, parameters and buffers of ``source``, now and later."""
    for name in ("_modules", "_parameters", "_buffers", "_non_persistent_buffers_set"):
        vars(module)[name] = vars(source)[name]


def gradient_hooks(leaf: torch.Tensor) -> tuple[dict[int, Any], dict[int, Any]]:
    """Return the hooks that run before a leaf's gradient is accumulated, and those after."""
    return leaf._backward_hooks or {}, leaf._post_accumulate_grad_hooks or {}


# What torch keeps for the whole process, and simulated ranks keep apart.
_Flag = tuple[Callable[[], Any], Callable[[Any], object]]
_native: Any = torch._C
_cuda: Any = torch.cuda
_FLAGS = """
    math_sdp_allow_fp16_bf16_reduction mkldnn_enabled mkldnn_deterministic
    cudnn_enabled cudnn_benchmark cudnn_deterministic nnpack_enabled miopen_immediate warnAlways
    deterministic_fill_uninitialized_memory cublas_allow_fp16_accumulation
    cpu_allow_fp16_reduced_precision_reduction
"""
# Each comes after those from which it inherits.
_PRECISIONS = (
    ("generic", "all"),
    *((backend, op) for backend in ("cuda", "mkldnn") for op in ("all", "matmul", "conv", "rnn")),
)
PROCESS_VARIABLES = (
    (torch.nn.modules.module, "_global_is_full_backward_hook"),
    (torch.__future__, "_overwrite_module_params_on_conversion"),
    (torch.__future__, "_swap_module_params_on_conversion"),
    (torch.backends.mha, "_is_fastpath_enabled"),
)
PROCESS_TABLES = (
    vars(torch._tensor_str.PRINT_OPTS),
    *(
        table
        for name, table in vars(torch.nn.modules.module).items()
        if name.startswith("_global_") and isinstance(table, dict)
    ),
)
# What a `with` block sets for its length, by module, with the value outside any block.
BLOCK_VARIABLES: dict[str, dict[str, Any]] = {
    "torch.autograd.forward_ad": {"_current_level": -1},
    "torch.autograd.graph": {"_allow_mutation_on_saved_tensors_enabled": False},
    "torch._functorch.eager_transforms": {"JVP_NESTING": 0},
    "torch.nn.utils.parametrize": {"_cache_enabled": 0, "_cache": {}},
    "torch.utils.checkpoint": {
        "_checkpoint_debug_enabled": None,
        "_enable_checkpoint_early_stop": None,
    },
    "torch.utils._device": {"CURRENT_DEVICE": None},
    "torch.utils._python_dispatch": {
        "_is_in_torch_dispatch_mode": False,
        "_is_in_non_infra_torch_dispatch_mode": False,
        "_is_in_any_mode_without_ignore_compile_internals": False,
    },
}
# The module of each type of device has these functions, which hold its lock.
DEVICE_START_UP = "_lazy_init", "_lazy_call"


def process_flags() -> Iterator[_Flag]:
    """Yield a reader and a writer for each setting that torch's C++ keeps for all threads."""
    for name in _FLAGS.split():
        yield getattr(_native, f"_get_{name}"), getattr(_native, f"_set_{name}")
    for name in ("flash", "fa3", "mem_efficient", "math", "cudnn", "overrideable"):
        yield getattr(_native, f"_get_{name}_sdp_enabled"), getattr(_native, f"_set_sdp_use_{name}")
    for dtype in ("fp16", "bf16"):
        name = f"cublas_allow_{dtype}_reduced_precision_reduction"
        yield getattr(_native, f"_get_{name}"), _spread(getattr(_native, f"_set_{name}"))
    yield _native._check_sparse_tensor_invariants, _native._set_check_sparse_tensor_invariants
    yield (
        lambda: (torch.is_anomaly_enabled(), torch.is_anomaly_check_nan_enabled()),
        _spread(torch.set_anomaly_enabled),
    )
    yield (
        lambda: (
            _native._get_deterministic_algorithms(),
            _native._get_deterministic_algorithms_warn_only(),
        ),
        lambda both: _native._set_deterministic_algorithms(both[0], warn_only=both[1]),
    )
    yield _read_precisions, _spread(_write_precisions)
    yield _read_stance, _write_stance
    yield _read_attention_order, _spread(_write_attention_order)
    yield (
        lambda: frozenset(torch._weights_only_unpickler._marked_safe_globals_set),
        lambda safe: setattr(torch._weights_only_unpickler, "_marked_safe_globals_set", set(safe)),
    )


def thread_flags() -> Iterator[_Flag]:
    """Yield a reader and a writer for each setting that torch keeps for each thread."""
    yield torch.is_grad_enabled, torch.set_grad_enabled
    yield _native._is_fwd_grad_enabled, _native._set_fwd_grad_enabled
    yield _read_default_device, torch.set_default_device
    yield torch.is_autocast_cache_enabled, torch.set_autocast_cache_enabled
    yield from (*_autocast_flags("cpu"), *_autocast_flags("cuda"))


def _autocast_flags(device: str) -> Iterator[_Flag]:
    yield lambda: torch.is_autocast_enabled(device), lambda x: torch.set_autocast_enabled(device, x)
    yield lambda: torch.get_autocast_dtype(device), lambda x: torch.set_autocast_dtype(device, x)


def _read_default_device() -> torch.device | None:
    context = getattr(torch._GLOBAL_DEVICE_CONTEXT, "device_context", None)
    return context.device if context else None


def _read_stance() -> tuple[Any, ...]:
    """The compiler takes seconds to import, so a program that has not done so is spared that."""
    stance = getattr(sys.modules.get("torch._dynamo.eval_frame"), "_stance", None)
    return tuple(vars(stance).values()) if stance else ("default", False, None)


def _write_stance(fields: tuple[Any, ...]) -> None:
    compiler: Any = sys.modules["torch._dynamo.eval_frame"]
    compiler._stance = compiler.DynamoStance(*fields)


# The order in which torch tries its attention kernels, and then the one that it took for the GPU.
_default_attention_orders = [_native._get_sdp_priority_order()]


def settle_attention_order() -> None:
    """Make torch's first choice of an attention kernel for CUDA, in which it may reorder them.

    It does that once in a process, so otherwise one simulated rank alone would get the new order.
    """
    if len(_default_attention_orders) > 1:
        return
    first, before = _default_attention_orders[0], _native._get_sdp_priority_order()
    with (
        without_torch_function(),
        without_torch_dispatch(),
        warnings.catch_warnings(action="ignore"),
        suppress(RuntimeError),  # the program may have turned off each kernel that would serve
    ):
        x = torch.empty(1, 1, 1, 1, device="cpu")
        torch.ops.aten._fused_sdp_choice.default._op_dk(_native.DispatchKey.CUDA, x, x, x)
    after = _native._get_sdp_priority_order()
    _default_attention_orders.append(first if after == before else after)
    _write_attention_order(before, is_settled=False)


def _read_attention_order() -> tuple[list[int], bool]:
    if torch.cuda.is_initialized():
        settle_attention_order()
    return _native._get_sdp_priority_order(), len(_default_attention_orders) > 1


def _write_attention_order(order: list[int], is_settled: bool) -> None:
    is_default = not is_settled and order == _default_attention_orders[0]
    _native._set_sdp_priority_order(_default_attention_orders[-1] if is_default else order)


def _spread(function: Callable[..., object]) -> Callable[[Any], object]:
    return lambda values: function(*values)


def _read_precisions() -> tuple[Any, ...]:
    def older(read: Callable[[], Any]) -> Any:
        try:
            return read()
        except RuntimeError:  # the program has used the newer settings
            return None

    newer = [_native._get_fp32_precision_getter(*place) for place in _PRECISIONS]
    return older(torch.get_float32_matmul_precision), older(_native._get_cudnn_allow_tf32), newer


def _write_precisions(matmul: str | None, cudnn: bool | None, newer: Sequence[str]) -> None:
    torch.set_float32_matmul_precision(matmul or "highest")
    _native._set_cudnn_allow_tf32(cudnn is not False)
    for place, precision in zip(_PRECISIONS, newer, strict=True):
        _native._set_fp32_precision_setter(*place, "none")
        if _native._get_fp32_precision_getter(*place) != precision:
            _native._set_fp32_precision_setter(*place, precision)


def when_cuda_starts(job: Callable[[], None]) -> None:
    """Have the thread that starts CUDA do this first, if it has not been asked already."""
    if all(queued is not job for queued, _ in _cuda._queued_calls):
        _cuda._queued_calls.insert(0, (job, []))


def pending_cuda_seeds() -> tuple[Any, ...]:
    """Return the calls that will set CUDA's generators when it starts."""
    states = [call for call in _cuda._queued_calls if _sets_generator(call)]
    return states, dict(vars(_cuda._lazy_seed_tracker))


def set_pending_cuda_seeds(pending: tuple[Any, ...]) -> None:
    """Put those calls back. If CUDA has started since, run them on new generators."""
    states, seeds = pending
    if torch.cuda.is_initialized():
        torch.cuda.seed_all()
        for job, _ in filter(None, [*states, *seeds["call_order"]]):
            job()
    else:
        others = [call for call in _cuda._queued_calls if not _sets_generator(call)]
        _cuda._queued_calls[:] = others + states
        vars(_cuda._lazy_seed_tracker).update(seeds)


def _sets_generator(call: tuple[Any, ...]) -> bool:
    return getattr(call[0], "__module__", None) == "torch.cuda.random"


def join_dual_level(level: int) -> None:
    """Tell torch's Python which level of forward AD is open, or -1, and leave its C++ alone."""
    torch.autograd.forward_ad._current_level = level


def dual_level() -> int:
    return torch.autograd.forward_ad._current_level


def custom_operator_variables(op: CustomOperator) -> dict[str, Any]:
    """Return a copy of all that the dispatcher's kernels look up in ``op`` when they run."""
    return {name: copy(x) if isinstance(x, dict | set) else x for name, x in vars(op).items()}


def redefine_custom_operator(op: CustomOperator, function: Callable[..., Any]) -> None:
    op._init_fn = function


# In this block, dispatch modes such as a FLOP counter see no operator.
without_torch_dispatch = torch._C._DisableTorchDispatch
# What `torch.nn.functional.grouped_mm` calls.
grouped_mm = torch._grouped_mm
# Whether the engine is running, which turns `__torch_function__` off for classes and modes alike.
is_without_torch_function = torch._C._is_torch_function_all_disabled


# A mode with this key runs below all others, and torch starts no GPU under it.
FAKE_MODE = torch._C._TorchDispatchModeKey.FAKE
without_dispatch_modes = torch.utils._python_dispatch._disable_current_modes
TRUNCATED_NORMAL = torch.nn.init._no_grad_trunc_normal_.__name__
# A dispatch key that comes before autograd, and for which torch has no kernels.
_SPARE = _native.DispatchKey.AutocastIPU


def default_device() -> torch.device | None:
    return torch.utils._device.CURRENT_DEVICE


def checkpoint_checks() -> tuple[Any, str]:
    """Return where the functions are, by name, with which a checkpoint describes what it saves."""
    return import_module("torch.utils.checkpoint"), "_allowed_determinism_checks_to_fns"


def autocast_operators() -> list[Operator]:
    """Return those that autocast on CUDA has a policy for."""
    names = torch._C._dispatch_get_registrations_for_dispatch_key("AutocastCUDA")
    paths = (
        f"{name}.default".removeprefix("aten::").split(".") for name in names if "aten::" in name
    )
    return [getattr(getattr(torch.ops.aten, name), overload) for name, overload, *_ in paths]


def define_interceptions(kernels: dict[Operator, Callable[..., Any]]) -> None:
    """While :func:`intercepting`, a call goes to ``kernel(proceed, *args)`` before autograd."""

    def intercepted(op: Operator, keys: Any, /, *args: Any, **kwargs: Any) -> Any:
        return kernels[op](partial(op.redispatch, keys.remove(_SPARE)), *args, **kwargs)

    _fallbacks.fallback(torch.library.fallthrough_kernel, _SPARE.name)
    for op in kernels:
        _aten_library.impl(op, partial(intercepted, op), _SPARE.name, with_keyset=True)


@contextmanager
def intercepting(is_on: bool) -> Iterator[None]:
    with (
        _native._IncludeDispatchKeyGuard(_SPARE),
        _native._SetExcludeDispatchKeyGuard(_SPARE, not is_on),
    ):
        yield


def run_as_one_node(op: Operator, *args: Any) -> Any:
    """Use the operator's own derivative, as on a device that has a kernel for it."""
    return op._op_dk(torch._C.DispatchKey.Autograd, *args)


def run_explicit_composite(op: Operator, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    return op._op_dk(torch._C.DispatchKey.CompositeExplicitAutograd, *args, **kwargs)


def ranks_saving_together() -> list[int] | None:
    """In a hook of ``distributed.checkpoint.save``, return the ranks of its plan. None if alone."""
    frame: Any = sys._getframe()
    while frame and "distW" not in frame.f_code.co_freevars:
        frame = frame.f_back
    dist: Any = torch.distributed
    if frame is None:  # a planner is being used by itself
        return dist.get_process_group_ranks(None) if dist.is_initialized() else None
    saver, is_collective = frame.f_locals["distW"], frame.f_locals.get("use_collectives", True)
    return dist.get_process_group_ranks(saver.group) if saver.use_dist and is_collective else None


def dtensor_versioned_with(dtensor: Any, versioned: torch.Tensor) -> Any:
    """Do for a DTensor what :func:`alias_versioned_with` does."""
    alias = alias_versioned_with(dtensor, versioned, type(dtensor))
    alias._local_tensor, alias._spec = dtensor._local_tensor, dtensor._spec
    return alias
