"""Every private torch function that this package calls. If a new torch breaks one, fix it here.

Each has no public equivalent, or one that costs more time than a small kernel launch. The only other use
of torch's internals is in `Linear`, which extends nn.Module's own ways to move, save and load buffers.
"""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.autograd import forward_ad

Sizes = tuple[int, ...]

# A CPU-only torch lacks these, and then nothing calls them.
if torch.backends.cuda.is_built():  # type: ignore[no-untyped-call]
    # The code that torch.compile generates allocates with this, in under half the time of torch.empty.
    empty_strided_cuda: Callable[[Sizes, Sizes, torch.dtype], Tensor]
    empty_strided_cuda = torch._C._dynamo.guards._empty_strided_cuda  # type: ignore[attr-defined]
    # torch.cuda.current_stream builds a Python object, and this returns the bare cudaStream_t.
    current_raw_stream = torch._C._cuda_getCurrentRawStream
    current_device_index = torch._C._cuda_getDevice


def in_forward_mode() -> bool:
    """Tell whether forward-mode autograd is active, as it is inside `jvp` and `dual_level`."""
    return forward_ad._current_level >= 0


def is_intercepted() -> bool:
    """Tell whether a dispatch mode, the JIT tracer or a functorch transform is watching operators."""
    return (
        torch._C._len_torch_dispatch_stack() > 0
        or torch._C._is_tracing()
        or torch._C._are_functorch_transforms_active()
    )


def has_hooks(module: nn.Module) -> bool:
    forward, backward = module._forward_hooks, module._backward_hooks
    return any((forward, backward, module._forward_pre_hooks, module._backward_pre_hooks))
