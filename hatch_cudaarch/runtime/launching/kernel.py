"""One kernel of a device library."""

import ctypes
import math
import operator
from collections.abc import Callable, Sequence
from functools import cache, lru_cache, partial
from pathlib import Path
from typing import Any, NamedTuple, Optional

from ..libcuda import DriverError, ask_number, call_driver, driver_library
from ..machine import driver
from .arrays import gpu_array, torch_stream
from .configuration import ATTRIBUTE_LIST, SHAPE, Dimensions, packed_attributes, three_dimensions
from .contexts import INVALID_CONTEXT, context_of, primary_context
from .fatbins import Fatbins
from .index import KernelEntry
from .launcher import Launch, Launcher

# These are values of CUfunction_attribute in cuda.h.
_MAX_THREADS, _STATIC_SHARED_MEMORY, _MAX_DYNAMIC_SHARED_MEMORY, _ALLOWS_LARGE_CLUSTERS = 0, 1, 8, 14
# This is CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT.
_MULTIPROCESSORS = 16
# A kernel must opt in to clusters of more thread blocks than this.
_PORTABLE_CLUSTER_SIZE = 8
_NO_ATTRIBUTES = ATTRIBUTE_LIST.pack(0, 0)
_PREPARED_LAUNCHES_KEPT = 256
_NEVER_ARRAYS = {int, float, bool, bytes, type(None)}


class _Loaded(NamedTuple):
    """A kernel's handle, and its limits on one GPU."""

    handle: ctypes.c_void_p
    max_threads: int
    shared_memory_by_default: int
    most_shared_memory: int


class Kernel:
    """`choose_device` supplies the default GPU, and `require` raises unless a GPU has code for the kernel."""

    def __init__(
        self,
        entry: KernelEntry,
        fatbins: Fatbins,
        choose_device: Callable[[Optional[int]], int],
        require: Callable[[int], None],
    ) -> None:
        self.name, self.symbol, self.signature = entry.name, entry.symbol, entry.signature
        self.file: Path = fatbins.folder / entry.file
        self.max_threads = entry.max_threads
        self._entry, self._fatbins = entry, fatbins
        self._choose_device, self._require = choose_device, require
        self._launcher_for = cache(partial(Launcher, entry))
        self._loaded: dict[int, _Loaded] = {}
        self._prepare_once = lru_cache(_PREPARED_LAUNCHES_KEPT, typed=True)(self.prepare)

    def __repr__(self) -> str:
        return f"<kernel {self.signature}>"

    def handle(self, device: Optional[int] = None) -> int:
        """Return the CUkernel, for driver calls such as those about occupancy."""
        return self._on(self._choose_device(device)).handle.value or 0

    def launch(
        self,
        grid: Dimensions,
        block: Dimensions,
        *arguments: Any,
        shared_memory: int = 0,
        stream: Any = None,
        device: Optional[int] = None,
        **attributes: Any,
    ) -> None:
        """Queue the kernel. By default it runs where its arrays are, on the caller's current stream."""
        if len(arguments) != len(self._entry.parameters):
            raise self._wrong_count(len(arguments))
        values = list(arguments)
        for index, value in enumerate(arguments):
            if type(value) not in _NEVER_ARRAYS and (array := gpu_array(value)):
                values[index] = array
                device = array.device if device is None else device
                stream = array.stream if stream is None else stream
        if type(device) is not int:
            device = self._choose_device(device)
        try:
            launch = self._prepare_once(grid, block, shared_memory, device, **attributes)
        except TypeError:
            # A list cannot be a key of the cache. Any other mistake is raised again.
            launch = self.prepare(grid, block, shared_memory, device, **attributes)
        launch(torch_stream(device) if stream is None else stream, *values)

    def prepare(
        self,
        grid: Dimensions,
        block: Dimensions,
        shared_memory: int = 0,
        device: Optional[int] = None,
        *,
        last_arguments: Sequence[Any] = (),
        **attributes: Any,
    ) -> Launch:
        """Check a configuration once, and return the function `launch(stream, *arguments)` for it.

        `last_arguments` are the same for every launch, and that function takes only those before them.
        """
        if (varying := len(self._entry.parameters) - len(last_arguments)) < 0:
            raise self._wrong_count(len(last_arguments))
        device = self._choose_device(device)
        loaded = self._on(device)
        grid, block = three_dimensions("grid", grid), three_dimensions("block", block)
        self._allow(loaded, device, math.prod(block), operator.index(shared_memory))
        attribute_list, packed = _NO_ATTRIBUTES, None
        if attributes:
            packed = packed_attributes(attributes)
            attribute_list = ATTRIBUTE_LIST.pack(ctypes.addressof(packed), len(attributes))
            cluster = three_dimensions("cluster_dimension", attributes.get("cluster_dimension", 1))
            self._allow_cluster(loaded, device, math.prod(cluster))
        # An empty input gives an empty grid, which the driver would refuse.
        start = driver_library().cuLaunchKernelEx if all(grid) else lambda *_: 0
        handle = ctypes.c_void_p.from_param(loaded.handle.value)

        # The default argument keeps the attributes in memory for as long as the launch is.
        def recover(status: int, config: object, pointers: object, _: object = packed) -> None:
            if status == INVALID_CONTEXT:
                with context_of(device):
                    status = start(config, handle, pointers, None)
            if status:
                given = {"grid": grid, "block": block, "shared_memory": shared_memory, **attributes}
                settings = ", ".join(f"{name}={value}" for name, value in given.items())
                raise DriverError(f"launching {self.name} on GPU {device} with {settings}", status)

        launcher = self._launcher_for(varying)
        launch = launcher.bind(
            start=start,
            handle=handle,
            shape=SHAPE.pack(*grid, *block, shared_memory),
            attributes=attribute_list,
            last_arguments=launcher.pack_last_arguments(last_arguments, device),
            device=device,
            # With one GPU any context is right, and the driver says so if the thread has none.
            context=primary_context(device).value if len(driver().gpus) > 1 else None,
            get_context=driver_library().cuCtxGetCurrent,
            recover=recover,
        )
        # Python names the function when it is called with too few or too many arguments.
        launch.__qualname__ = f"launch of {self.name}"
        return launch

    def resident_thread_blocks(
        self, block: Dimensions, shared_memory: int = 0, cluster: int = 1, device: Optional[int] = None
    ) -> int:
        """Return how many thread blocks the whole GPU can run at once, in clusters of this size."""
        device = self._choose_device(device)
        loaded, block = self._on(device), three_dimensions("block", block)
        self._allow(loaded, device, math.prod(block), operator.index(shared_memory))
        with context_of(device):
            if cluster == 1:
                query = "cuOccupancyMaxActiveBlocksPerMultiprocessor"
                each = ask_number(query, loaded.handle, math.prod(block), ctypes.c_size_t(shared_memory))
                return each * ask_number("cuDeviceGetAttribute", _MULTIPROCESSORS, device)
            self._allow_cluster(loaded, device, cluster)
            packed = packed_attributes({"cluster_dimension": cluster})
            shape, no_stream = SHAPE.pack(cluster, 1, 1, *block, shared_memory), bytes(8)
            config = shape + no_stream + ATTRIBUTE_LIST.pack(ctypes.addressof(packed), 1)
            return cluster * ask_number("cuOccupancyMaxActiveClusters", loaded.handle, config)

    def _wrong_count(self, given: int) -> TypeError:
        return TypeError(f"{self.signature} takes {len(self._entry.parameters)} arguments, not {given}")

    def _on(self, device: int) -> _Loaded:
        if device not in self._loaded:
            self._require(device)
            with context_of(device):
                handle = self._fatbins.kernel(self._entry)
                max_threads, static, by_default = (
                    ask_number("cuKernelGetAttribute", attribute, handle, device)
                    for attribute in (_MAX_THREADS, _STATIC_SHARED_MEMORY, _MAX_DYNAMIC_SHARED_MEMORY)
                )
            most = driver().gpus[device].shared_memory_per_block - static
            self._loaded[device] = _Loaded(handle, max_threads, by_default, most)
        return self._loaded[device]

    def _allow_cluster(self, loaded: _Loaded, device: int, size: int) -> None:
        if size > _PORTABLE_CLUSTER_SIZE:
            call_driver("cuKernelSetAttribute", _ALLOWS_LARGE_CLUSTERS, 1, loaded.handle, device)

    def _allow(self, loaded: _Loaded, device: int, threads: int, shared_memory: int) -> None:
        """The driver would answer each of these mistakes with no more than "invalid argument"."""
        if not 1 <= threads <= loaded.max_threads:
            raise ValueError(
                f"a thread block of {self.name} must have 1 to {loaded.max_threads} threads, not {threads}"
            )
        if not 0 <= shared_memory <= loaded.most_shared_memory:
            raise ValueError(
                f"{self.name} can have up to {loaded.most_shared_memory:,} bytes of dynamic shared memory "
                f"on GPU {device}, not {shared_memory:,}"
            )
        if shared_memory > loaded.shared_memory_by_default:
            # The limit only ever gets this one value, so no thread can lower it under another's launch.
            most = loaded.most_shared_memory
            call_driver("cuKernelSetAttribute", _MAX_DYNAMIC_SHARED_MEMORY, most, loaded.handle, device)
            self._loaded[device] = loaded._replace(shared_memory_by_default=most)
