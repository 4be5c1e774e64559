"""Describe matrices to the Tensor Memory Accelerator."""

from __future__ import annotations

import ctypes
from functools import lru_cache
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from .._cudaarch import DeviceLibrary

# These are the rows of a matrix and their bytes, and then those of a box.
MapSizes = tuple[int, int, int, int]

_MAP_BYTES, _MAP_ALIGNMENT = 128, 64
# These are CU_TENSOR_MAP_DATA_TYPE_UINT8 and CU_TENSOR_MAP_L2_PROMOTION_L2_256B.
_BYTES, _L2_PROMOTION = 0, 3
# This has the CUtensorMapSwizzle for each width of a box.
_SWIZZLES = {64: 2, 128: 3}
# Two maps for each layer of a large model at several batch sizes take some megabytes.
_MAPS_KEPT = 16384


@lru_cache(_MAPS_KEPT)
def tensor_map(library: DeviceLibrary, address: int, sizes: MapSizes) -> bytes:
    """Return the CUtensorMap of the matrix at an address.

    A map holds nothing but these numbers, so a cached one is right for whatever is at that address now.
    """
    from .._cudaarch import call_driver

    rows, row_bytes, box_rows, box_bytes = sizes
    memory = ctypes.create_string_buffer(_MAP_BYTES + _MAP_ALIGNMENT)
    start = -ctypes.addressof(memory) % _MAP_ALIGNMENT
    wide, narrow = ctypes.c_uint64 * 2, ctypes.c_uint32 * 2
    matrix = ctypes.c_void_p(address), wide(row_bytes, rows), wide(row_bytes)
    box = narrow(box_bytes, box_rows), narrow(1, 1), 0, _SWIZZLES[box_bytes]
    with library.context():
        target = ctypes.byref(memory, start)
        call_driver("cuTensorMapEncodeTiled", target, _BYTES, 2, *matrix, *box, _L2_PROMOTION, 0)
    return memory.raw[start : start + _MAP_BYTES]
