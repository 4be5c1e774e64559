"""Which modules can hold NVFP4 weights, and how one becomes such a module in place."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from functools import cache
from typing import Any

from torch import Tensor, nn

from .._stored import STORED_FORMAT, stored_prefix
from .experts import DOWN, PackedExperts, PackedLlama4Experts, first_projection
from .linear import Linear, PackedMatrix
from .module import PackedModule, change_class
from .packed import Form, Packed

# Classes of transformers are matched by name, so that it stays optional. Both store transposed weights.
_TRANSPOSED_KINDS: dict[str, type[PackedModule]] = {
    "transformers.pytorch_utils.Conv1D": PackedMatrix,
    "transformers.models.llama4.modeling_llama4.Llama4TextExperts": PackedLlama4Experts,
}
_EXPERTS_DECORATOR = "transformers.integrations.moe"


@cache
def _kind_of_class(cls: type[nn.Module]) -> type[PackedModule] | None:
    if issubclass(cls, nn.Linear):
        return Linear
    # The decorator's flags describe the forward method only if no subclass has replaced that.
    if getattr(cls.forward, "__globals__", {}).get("__name__") == _EXPERTS_DECORATOR:
        return PackedExperts
    return _TRANSPOSED_KINDS.get(f"{cls.__module__}.{cls.__name__}")


def kind_of(module: nn.Module) -> type[PackedModule] | None:
    """Return the class that would run this module on NVFP4 weights, if there is one."""
    cls: Any = module.unpacked_class if isinstance(module, PackedModule) else type(module)
    return _kind_of_class(cls)


def weight_names(module: nn.Module) -> tuple[str, ...]:
    """Return the parameters that converting this module would pack."""
    kind = kind_of(module)
    if kind is None:
        return ()
    return (first_projection(module), DOWN) if issubclass(kind, PackedExperts) else ("weight",)


def form_of(module: nn.Module, name: str) -> Form:
    weight, kind = getattr(module, name), kind_of(module)
    is_transposed = module.is_transposed if kind is PackedExperts else kind in _TRANSPOSED_KINDS.values()
    shape = (weight.mT if is_transposed else weight).shape
    return Form(tuple(shape), weight.dtype, bool(is_transposed), not getattr(module, "is_concatenated", True))


@cache
def _packed_class(cls: Any) -> type[PackedModule]:
    if cls is nn.Linear:
        return Linear
    kind = _kind_of_class(cls)
    assert kind is not None
    # A subclass of nn.Linear keeps its own forward method, in which super() now reaches ours.
    bases = (cls, kind) if kind is Linear else (kind, cls)
    # Libraries find layers by the names of their classes, so the name stays.
    return type(
        cls.__name__, bases, {"unpacked_class": cls, "__reduce_ex__": _reduce, "__module__": __name__}
    )


def _reduce(module: PackedModule, protocol: int) -> tuple[object, ...]:
    """pickle cannot look up a class that was made at run time."""
    return _new_module, (module.unpacked_class,), module.__getstate__()  # type: ignore[no-untyped-call]


def _new_module(cls: Any) -> PackedModule:
    return object.__new__(_packed_class(cls))


def pack(module: nn.Module, weights: Mapping[str, Packed], quantizes_inputs: bool | None) -> None:
    """Replace the module's parameters with these. It stays the same object, with the same hooks."""
    change_class(module, _packed_class(type(module)))  # type: ignore[arg-type]
    assert isinstance(module, PackedModule)
    for name, packed in weights.items():
        module.store(name, packed)
    module.quantizes_inputs = quantizes_inputs


def packed_modules(model: nn.Module) -> Iterator[tuple[str, PackedModule]]:
    """Yield the converted modules, under each of their names."""
    found = model.named_modules(remove_duplicate=False)
    return ((name, module) for name, module in found if isinstance(module, PackedModule))


def qualified(prefix: str, name: str) -> str:
    """Return the key of a module's tensor. The outermost module has no prefix."""
    return f"{prefix}.{name}" if prefix else name


def dense_state(model: nn.Module, state: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Return the part of the model's state dict that is not NVFP4."""
    ours = set()
    for prefix, module in packed_modules(model):
        records = (stored_prefix(name) + STORED_FORMAT for name in module.packed_names())
        ours |= {
            qualified(prefix, name) for name in (*module.packed_buffers(), *module.packed_names(), *records)
        }
    return {key: tensor for key, tensor in state.items() if key not in ours}
