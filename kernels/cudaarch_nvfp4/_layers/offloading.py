"""Read the parameters that accelerate has moved out of a model, which holds meta tensors in their place."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from torch import Tensor, nn


def _hooks_of(module: nn.Module) -> Iterator[Any]:
    hook = vars(module).get("_hf_hook")
    if hook is not None:
        yield from getattr(hook, "hooks", [hook])


def has_hooks(model: nn.Module) -> bool:
    return any(any(_hooks_of(module)) for module in model.modules())


def _offloading_hook(model: nn.Module, key: str) -> tuple[Any, str]:
    """Return the hook that holds a tensor, or None, and the tensor's name for that hook."""
    names = key.split(".")
    for depth in reversed(range(len(names))):
        for hook in _hooks_of(model.get_submodule(".".join(names[:depth]))):
            if getattr(hook, "offload", False):
                return hook, ".".join(names[depth:])
    return None, key


def value_of(model: nn.Module, key: str, tensor: Tensor) -> Tensor:
    """Return `tensor`, which the model holds under `key`, or its values if it was offloaded."""
    hook, name = _offloading_hook(model, key) if tensor.is_meta else (None, key)
    return tensor.detach() if hook is None else hook.weights_map[name].to(tensor.dtype)


def place_of(model: nn.Module, key: str, tensor: Tensor) -> Any:
    """Return the device on which the model computes with a tensor."""
    hook, _ = _offloading_hook(model, key) if tensor.is_meta else (None, key)
    return tensor.device if hook is None else hook.execution_device


def release(model: nn.Module, key: str) -> None:
    """Stop offloading a parameter that has been packed. Its buffers stay where the layer computes."""
    hook, name = _offloading_hook(model, key)
    if hook is not None:
        # Removing the hook would restore each tensor that is listed here.
        hook.original_devices.pop(name, None)
        if hook.offload_buffers:
            _keep_buffers(hook, model.get_submodule(key.removesuffix(name).rstrip(".")))
        # Otherwise the hook would keep the dense weights alive on the CPU.
        getattr(getattr(hook.weights_map, "dataset", None), "state_dict", {}).pop(key, None)


def _keep_buffers(hook: Any, module: nn.Module) -> None:
    """The hook has no copy of the new buffers to load, so it must leave all of the module's buffers alone."""
    for name, buffer in list(module.named_buffers(recurse=hook.place_submodules)):
        if buffer.is_meta:
            owner, _, attribute = name.rpartition(".")
            setattr(module.get_submodule(owner), attribute, hook.weights_map[name].to(hook.execution_device))
    hook.offload_buffers = False
