"""Every private torch function that this package calls. If a new torch breaks one, fix it here.

Each has no public equivalent, or one that costs more time than a small kernel launch. The only other use
of torch's internals is in `PackedModule`, which extends nn.Module's own ways to move, save and load buffers.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd import forward_ad
from torch.compiler import is_dynamo_compiling
from torch.utils import _pytree

Sizes = tuple[int, ...]

# A CPU-only torch lacks these, and then nothing calls them.
if torch.backends.cuda.is_built():  # type: ignore[no-untyped-call]
    # The code that torch.compile generates allocates with this, in under half the time of torch.empty.
    empty_strided_cuda: Callable[[Sizes, Sizes, torch.dtype], Tensor]
    empty_strided_cuda = torch._C._dynamo.guards._empty_strided_cuda  # type: ignore[attr-defined]
    # torch.cuda.current_stream builds a Python object, and this returns the bare cudaStream_t.
    current_raw_stream = torch._C._cuda_getCurrentRawStream
    current_device_index = torch._C._cuda_getDevice


_dispatch_modes = torch._C._len_torch_dispatch_stack
_is_tracing = torch._C._is_tracing
_is_transforming = torch._C._are_functorch_transforms_active


def is_intercepted() -> bool:
    """Tell whether a dispatch mode, the JIT tracer or a functorch transform is watching operators."""
    return _dispatch_modes() > 0 or _is_tracing() or _is_transforming()


def can_skip_dispatcher(tensor: Tensor, wants_gradient: bool) -> bool:
    """torch's dispatcher costs more than a small kernel, so it is used only if something needs it."""
    # torch would silently take the tangent of a custom operator to be zero.
    if forward_ad._current_level >= 0:
        raise RuntimeError("NVFP4 has no forward-mode gradients: call it outside jvp and dual_level")
    return (
        not is_dynamo_compiling()
        and (type(tensor) is Tensor or type(tensor) is nn.Parameter)
        and (tensor.is_cuda or tensor.is_cpu)
        and not (wants_gradient and torch.is_grad_enabled())
        and not is_intercepted()
    )


def guard_for(tensors: tuple[Tensor, ...]) -> Callable[..., bool]:
    """Return a test for tensors of the same class, type, device, sizes, strides and `requires_grad`.

    It also compares the dispatch keys that are active, so it fails under the JIT tracer or functorch.
    """
    guards = torch._C._dynamo.guards.TensorGuards
    return guards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None).check


def is_plain_eager() -> bool:
    """Rule out those ways of watching operators that `guard_for` does not notice."""
    return not (is_dynamo_compiling() or forward_ad._current_level >= 0 or _dispatch_modes())


# Tensor subclasses need these. torch's own guide to extending it uses them too.
no_subclass_functions = torch._C.DisableTorchFunctionSubclass
no_function_override = torch._C._disabled_torch_function_impl
map_tensors: Callable[[type, Callable[[Any], Any], Any], Any] = _pytree.tree_map_only
leaves: Callable[[Any], list[Any]] = _pytree.tree_leaves


def tensor_without_memory(cls: type[Tensor], like: Tensor, device: torch.device) -> Tensor:
    """Return an instance of a subclass that has the sizes, strides and type of `like`."""
    return Tensor._make_wrapper_subclass(
        cls, like.shape, like.stride(), like.storage_offset(), dtype=like.dtype, device=device
    )


def written_by(operator: Any, args: Sequence[object], kwargs: Mapping[str, object]) -> list[object]:
    """Return the arguments that an operator changes in place."""
    if not operator._schema.is_mutable:
        return []
    parameters = operator._schema.arguments
    given = dict(zip((each.name for each in parameters), args, strict=False)) | dict(kwargs)
    return leaves(
        [given.get(each.name) for each in parameters if each.alias_info and each.alias_info.is_write]
    )
