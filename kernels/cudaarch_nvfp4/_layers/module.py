"""What all converted modules share: packed parameters as buffers, and their stored form."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from torch.compiler import is_compiling

from .._checks import PACKAGE
from .._experts import QuantizedExperts, assemble_experts
from .._operations.repeats import Repeats
from .._stored import STORED_EXTRAS, STORED_FORMAT, STORED_TENSORS, read_extras, stored_prefix
from .._tensor import QuantizedTensor, assemble
from .packed import Form, Packed
from .weight import PackedWeight

_BUFFERS = (*STORED_TENSORS, *STORED_EXTRAS)
_INTEGERS = {1: torch.uint8, 4: torch.int32}
# A state dict holds this text under the parameter's own name. Without it, a loader that knows nothing of
# NVFP4 would skip our keys and leave random weights. With it, that loader fails on the shape.
_NOTICE = b"These weights are NVFP4. Load them with cudaarch_nvfp4."
_checked_parts: Repeats[Callable[[Tensor, Tensor, Tensor], QuantizedTensor | QuantizedExperts]] = Repeats()


def _assemble_matrix(data: Tensor, scales: Tensor, global_scale: Tensor) -> QuantizedTensor:
    return assemble(data, scales, global_scale, False, "swizzled")


class PackedModule(nn.Module):
    """A module with some of its parameters in NVFP4. It keeps its own class as a base, and its hooks.

    The packed tensors are plain buffers, so that compilers, CUDA graphs and offloading need to know nothing
    of them. Each parameter's name gives a `PackedWeight`.
    """

    unpacked_class: ClassVar[type[nn.Module]]
    quantizes_inputs: bool | None = None
    """None quantizes inputs if the layer has a scale for them and the GPU has FP4 tensor cores."""
    _packed_forms: dict[str, tuple[Form, tuple[str, ...]]]
    """Each packed parameter has its form and the names of its buffers here."""

    def packed(self, name: str) -> Packed:
        form, (data, scales, global_scale, input_scale, input_factors) = self._packed_forms[name]
        buffers: dict[str, Any] = self._buffers
        parts = buffers[data], buffers[scales], buffers[global_scale]
        # Someone may have replaced a buffer, but checking the parts in each call costs as much as a launch.
        if checked := _checked_parts.recall(form.shape, parts):
            quantized = checked(*parts)
        elif len(form.shape) == 3:
            quantized = QuantizedExperts(*parts)
            _checked_parts.remember(form.shape, parts, assemble_experts)
        else:
            quantized = QuantizedTensor(*parts, hi_first=False, layout="swizzled")
            _checked_parts.remember(form.shape, parts, _assemble_matrix)
        return Packed(form, quantized, buffers[input_scale], buffers[input_factors])

    def packed_names(self) -> list[str]:
        return list(self._packed_forms)

    def packed_buffers(self) -> dict[str, Tensor]:
        names = (name for _, names in self._packed_forms.values() for name in names)
        return {name: buffer for name in names if (buffer := self._buffers[name]) is not None}

    def store(self, name: str, packed: Packed) -> None:
        """Put `packed` in the place of the parameter `name`."""
        form, quantized, *extras = packed
        if isinstance(quantized, QuantizedTensor):
            quantized = quantized.detach().repack(hi_first=False, layout="swizzled")
        # Several layers may share a scale, and loading into one must not change another.
        copies = [None if each is None else each.clone() for each in (quantized.global_scale, *extras)]
        names = tuple(stored_prefix(name) + each for each in _BUFFERS)
        self._parameters.pop(name, None)
        self._buffers.update(zip(names, (quantized.data, quantized.scales, *copies), strict=True))
        self._packed_forms = vars(self).get("_packed_forms", {}) | {name: (form, names)}

    def unpack(self, device: torch.device | str | None = None) -> None:
        """Become the original module again, with dequantized parameters, or with empty ones on `device`."""
        for name, (form, buffers) in self._packed_forms.items():
            if device is None:
                values = self.packed(name).values().contiguous()
            else:
                values = torch.empty(form.parameter_shape, dtype=form.dtype, device=device)
            self._parameters[name] = nn.Parameter(values, requires_grad=False)
            for buffer in buffers:
                del self._buffers[buffer]
        del self._packed_forms
        vars(self).pop("quantizes_inputs", None)
        change_class(self, self.unpacked_class)

    def __getattr__(self, name: str) -> Any:
        if name not in self.__dict__.get("_packed_forms", ()):
            return super().__getattr__(name)
        packed = self.packed(name)
        # The compiler drops the dequantization if only the type or the shape is used.
        return packed.values() if is_compiling() else PackedWeight(packed, self.quantizes_inputs)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in self.__dict__.get("_packed_forms", ()):
            if not isinstance(value, nn.Parameter):
                raise TypeError(
                    f"only an nn.Parameter can replace the NVFP4 {name}, not {type(value).__name__}"
                )
            self.unpack()
            setattr(self, name, value)
        else:
            super().__setattr__(name, value)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        # `Module.to(dtype)` casts every floating-point buffer, so ours are viewed as integers while it runs.
        buffers: dict[str, Any] = self._buffers
        types = {name: buffer.dtype for name, buffer in self.packed_buffers().items()}
        for name, (form, names) in self._packed_forms.items():
            cast = fn(buffers[names[0]].new_empty(0, dtype=form.dtype))
            self._packed_forms = self._packed_forms | {name: (form._replace(dtype=cast.dtype), names)}
        buffers |= {name: buffers[name].view(_INTEGERS[dtype.itemsize]) for name, dtype in types.items()}
        try:
            return super()._apply(fn, recurse)  # type: ignore[no-untyped-call]
        finally:
            buffers |= {name: buffers[name].view(dtype) for name, dtype in types.items()}

    def _save_to_state_dict(self, destination: dict[str, Tensor], prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        for name in self._packed_forms:
            record = self.packed(name).quantized.state_dict()[STORED_FORMAT]
            destination[prefix + stored_prefix(name) + STORED_FORMAT] = record
            destination[prefix + name] = torch.tensor(list(_NOTICE), dtype=torch.uint8, device="cpu")

    def _load_from_state_dict(self, state_dict: dict[str, Tensor], prefix: str, *rest: Any) -> None:
        state, errors = dict(state_dict), rest[-1]
        for name, (form, _) in self._packed_forms.items():
            start, notice = prefix + stored_prefix(name), state.pop(prefix + name, None)
            if any(start + each in state for each in (*STORED_TENSORS, STORED_FORMAT)):
                stored = read_packed(state, start, form)
                if stored.fits_form:
                    self._make_room_for(name, stored)
                state |= stored.quantized.state_dict(start)
                del state[start + STORED_FORMAT]
            elif notice is not None:
                errors.append(
                    f"{prefix}{name} is not NVFP4 in the state dict, but is in the model: load the weights "
                    f"before quantize_model, or use {PACKAGE}.load_checkpoint"
                )
        super()._load_from_state_dict(state, prefix, *rest)

    def _make_room_for(self, name: str, stored: Packed) -> None:
        """The stored weights decide which extras there are, and whether experts are in halves."""
        current = self.packed(name)
        device = current.quantized.device
        if stored.has_halves != current.has_halves:
            room = Packed.zeros(stored.form._replace(shape=tuple(stored.quantized.shape)), device)
            self.store(name, current._replace(quantized=room.quantized))
        extras = (stored.input_scale, stored.input_factors)
        for buffer, extra in zip(self._packed_forms[name][1][-2:], extras, strict=True):
            held = self._buffers[buffer]
            if extra is None or held is None or held.shape != extra.shape:
                self._buffers[buffer] = None if extra is None else torch.empty_like(extra, device=device)


def read_packed(state: Mapping[str, Tensor], prefix: str, form: Form) -> Packed:
    """Read one parameter from a module's state dict."""
    quantized: QuantizedTensor | QuantizedExperts
    if len(form.shape) == 3:
        quantized = QuantizedExperts.from_state_dict(state, prefix)
    else:
        quantized = QuantizedTensor.from_state_dict(state, prefix).repack(hi_first=False, layout="swizzled")
    return Packed(form, quantized, *read_extras(state, prefix, quantized.shape))


def change_class(module: nn.Module, new_class: type[nn.Module]) -> None:
    old_forward = type(module).forward.__get__(module)
    module.__class__ = new_class
    # accelerate's hooks call the forward method that the module had when they were attached.
    for name in ("_old_forward", "forward"):
        if vars(module).get(name) == old_forward:
            vars(module)[name] = new_class.forward.__get__(module)
