"""Ask a GPU for its product kernels, and for the limits that decide between them."""

from __future__ import annotations

import ctypes
from contextlib import suppress
from functools import cache
from typing import TYPE_CHECKING

from .._format.matrix import ceil_div
from .costs import Limits
from .plan import Kernel, Placement

if TYPE_CHECKING:
    from .._cudaarch import DeviceLibrary

# These are values of CUdevice_attribute. The clocks are in kilohertz.
_CLOCK, _MULTIPROCESSORS, _MEMORY_CLOCK, _MEMORY_BUS_BITS = 13, 16, 36, 37
_SHARED_MEMORY_PER_SM, _CLUSTER_LAUNCH = 81, 120
# This is CUDA_ERROR_INVALID_CLUSTER_SIZE.
INVALID_CLUSTER_SIZE = 912
# This is CU_FUNC_ATTRIBUTE_PTX_VERSION, the capability that a kernel was compiled for, times 10.
_COMPILED_FOR = 5
# A GPU that shares the CPU's memory may report no clock for it, and an overlay may leave out the tensor
# cores' rate. Low values favour the kernels that read each weight only once.
_LEAST_BYTES_PER_CLOCK, _LEAST_MULTIPLIES = 32, 256


class Device:
    def __init__(self, index: int) -> None:
        from .._cudaarch import LoadError, arch, call_driver, gpu, load

        library: DeviceLibrary = load("_kernels", device=index)
        self.library, attribute = library, library.device_attribute
        self._shared_memory_per_sm = attribute(_SHARED_MEMORY_PER_SM)
        self._resident = cache(self._ask_resident)

        # The GPU may be running code for an older one, which would not wait for the kernels ahead of it.
        digits, handle = ctypes.c_int(), ctypes.c_void_p(library["sort_routes"].handle())
        with library.context():
            call_driver("cuKernelGetAttribute", ctypes.byref(digits), _COMPILED_FOR, handle, index)
        code = own = arch(divmod(digits.value, 10))
        # A GPU that is newer than the wheel's registry is taken to be as fast as the one whose code it runs.
        with suppress(LoadError):
            own = arch(gpu(index).capability)
        self.has_dependent_launch = code.supports("dependent-launch")
        # Memory transfers twice in each of its clocks.
        bytes_per_clock = 2 * attribute(_MEMORY_CLOCK) * attribute(_MEMORY_BUS_BITS) / 8 / attribute(_CLOCK)
        self.limits = Limits(
            attribute(_MULTIPROCESSORS),
            max(bytes_per_clock, _LEAST_BYTES_PER_CLOCK),
            own.bf16_multiplies_per_clock or _LEAST_MULTIPLIES,
            code.supports("clusters") and bool(attribute(_CLUSTER_LAUNCH)),
        )

        names = (name.replace("nvfp4::", "") for name in library if library.can_launch(name))
        parsed = (Kernel.parse(name, library[name].max_threads or 1) for name in names)
        most = gpu(index).shared_memory_per_block
        self.kernels = [each for each in parsed if each and each.shared_memory <= most]

    def place(self, kernel: Kernel, splits: int, thread_blocks: int) -> Placement:
        """Find the fewest thread blocks on each multiprocessor with which all of them run at once.

        A dependent launch fills whichever multiprocessors fall free first, and that can double its time.
        Asking for more shared memory than the kernel uses keeps its thread blocks spread out.
        """
        cluster, multiprocessors = splits if self.limits.has_clusters else 1, self.limits.multiprocessors
        most = self._resident(kernel, cluster, kernel.shared_memory)
        slots = ceil_div(most, multiprocessors)
        for each in range(ceil_div(thread_blocks, multiprocessors), slots):
            # One more would not fit, as the driver also reserves some for each thread block.
            padded = max(self._shared_memory_per_sm // (each + 1), kernel.shared_memory)
            if (resident := self._resident(kernel, cluster, padded)) >= thread_blocks:
                return Placement(each, resident, padded)
        return Placement(slots, most, kernel.shared_memory)

    def _ask_resident(self, kernel: Kernel, cluster: int, shared_memory: int) -> int:
        from .._cudaarch import DriverError

        try:
            return self.library[kernel.name].resident_thread_blocks(kernel.threads, shared_memory, cluster)
        except DriverError as error:
            # A slice of a GPU may have too few multiprocessors for the larger clusters.
            if error.status != INVALID_CLUSTER_SIZE:
                raise
            return 0
