"""What `load` returns for a library with `binding = "device"`."""

import operator
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from functools import cached_property, partial
from typing import Any, Optional

from ..libcuda import ask_number
from ..manifest import Refusal
from .configuration import Dimensions
from .contexts import context_of, current_device
from .fatbins import Fatbins
from .index import KernelEntry, SymbolEntry
from .kernel import Kernel
from .names import Names


class DeviceLibrary:
    """`absence` says why a GPU has no code for an entry, and `error_for` turns that into an error."""

    def __init__(
        self,
        fatbins: Fatbins,
        default_device: Optional[int],
        absence: Callable[[SymbolEntry, int], Optional[Refusal]],
        error_for: Callable[[Refusal, int], Exception],
    ) -> None:
        self._fatbins, self._default_device = fatbins, default_device
        self._absence, self._error_for = absence, error_for
        self._kernels: dict[str, Kernel] = {}

    def __repr__(self) -> str:
        return f"<device library {self._fatbins.folder}>"

    def __iter__(self) -> Iterator[str]:
        """Yield a name for each kernel."""
        return map(self._names.clearest, self._fatbins.index.kernels)

    def __contains__(self, name: str) -> bool:
        return bool(self._names.matches(name))

    def __getitem__(self, name: str) -> Kernel:
        if name not in self._kernels:
            entry = self._names.find(name)
            self._kernels[name] = Kernel(entry, self._fatbins, self._chosen, partial(self._require, entry))
        return self._kernels[name]

    def launch(self, name: str, grid: Dimensions, block: Dimensions, *arguments: Any, **options: Any) -> None:
        self[name].launch(grid, block, *arguments, **options)

    def can_launch(self, name: str, device: Optional[int] = None) -> bool:
        """Tell whether a GPU has code for a kernel. Its part, or an #if, may leave the GPU out."""
        return name in self and not self._absence(self._names.find(name), self._chosen(device))

    def variable(self, name: str, device: Optional[int] = None) -> tuple[int, int]:
        """Return the address and the size of a `__device__` or `__constant__` variable."""
        entry = self._variable_names.find(name)
        self._require(entry, device := self._chosen(device))
        with context_of(device):
            return self._fatbins.variable(entry.file, entry.symbol)

    def device_attribute(self, attribute: int, device: Optional[int] = None) -> int:
        """Return a CUdevice_attribute, such as 16 for the number of multiprocessors, to size a grid by."""
        return ask_number("cuDeviceGetAttribute", attribute, self._chosen(device))

    def context(self, device: Optional[int] = None) -> AbstractContextManager[None]:
        """Make a context of that GPU current, for calls such as cuTensorMapEncodeTiled that need one."""
        return context_of(self._chosen(device))

    @cached_property
    def _names(self) -> Names[KernelEntry]:
        return Names(self._fatbins.index.kernels, "kernel")

    @cached_property
    def _variable_names(self) -> Names[SymbolEntry]:
        return Names(self._fatbins.index.variables, "variable")

    def _chosen(self, device: Optional[int]) -> int:
        device = self._default_device if device is None else operator.index(device)
        return (current_device() or 0) if device is None else device

    def _require(self, entry: SymbolEntry, device: int) -> None:
        if refusal := self._absence(entry, device):
            raise self._error_for(refusal, device)
