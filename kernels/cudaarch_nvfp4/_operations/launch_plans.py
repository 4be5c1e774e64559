"""Choose each operation's kernel and grid from its sizes and the GPU's limits. Nothing here needs torch.

Each method returns a function that takes a stream and the addresses of the operation's arrays.
"""

from __future__ import annotations

import ctypes
import re
from functools import cached_property
from typing import TYPE_CHECKING, Literal, NamedTuple

from .._format import BLOCK, TILE_ROWS
from .._format.matrix import Matrix, ceil_div

if TYPE_CHECKING:
    from .._cudaarch import DeviceLibrary, Launch

# With "read" the global scale is in the GPU's memory, and with "given" it is an argument of the launch.
ScaleSource = Literal["read", "given", "find"]

_WARP = 32
_VECTOR_BYTES = 16
# Up to this size one thread block reads the whole tensor sooner than others could help it.
_SMALL_TENSOR_BYTES = 64 << 10
# The search for a scale has a limited grid, because all its thread blocks update the same atomic.
_MOST_SEARCHING_THREAD_BLOCKS = 8192
# Above this many blocks, two blocks for each thread are faster than twice as many threads.
_MANY_BLOCKS = 1 << 20
# A cooperative grid starts only when all of it fits, so it must leave room for kernels of other streams.
_COOPERATING_PER_MULTIPROCESSOR = 2
# These are CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT and CU_DEVICE_ATTRIBUTE_COOPERATIVE_LAUNCH.
_MULTIPROCESSORS, _CAN_COOPERATE = 16, 95
# This is CUDA_ERROR_COOPERATIVE_LAUNCH_TOO_LARGE.
_TOO_LARGE_TO_COOPERATE = 720


class ValueType(NamedTuple):
    name: str
    """The name of its struct in floats.cuh."""
    size: int


BFLOAT16, FLOAT16, FLOAT32 = ValueType("BFloat16", 2), ValueType("Float16", 2), ValueType("Float32", 4)


class LaunchPlans:
    """The launches for one GPU. Making this raises the loader's error if the wheel has no code for it."""

    def __init__(self, device: int) -> None:
        from .._cudaarch import load

        self._library: DeviceLibrary = load("_kernels", device=device)
        self._multiprocessors = self._library.device_attribute(_MULTIPROCESSORS)
        self._can_cooperate = self._library.device_attribute(_CAN_COOPERATE)

    def report_conversion(self) -> Launch:
        """Return `launch(stream, answer)`."""
        return self._library["report_conversion"].prepare(1, 1)

    def global_scale(self, values: ValueType, count: int) -> Launch:
        """Return `launch(stream, x, global_scale)`."""
        kernel, loads = self._numbered_kernels[f"find_global_scale<{values.name}"]
        threads, size = self._threads(kernel), count * values.size
        if size <= _SMALL_TENSOR_BYTES:
            return self._library[kernel].prepare(1, threads, last_arguments=[count])
        grid = min(ceil_div(size, threads * loads * _VECTOR_BYTES), _MOST_SEARCHING_THREAD_BLOCKS)
        clear = self._library["clear"].prepare(1, 1)
        search = self._library[kernel].prepare(grid, threads, last_arguments=[count])

        def launch(stream: int, x: int, global_scale: int) -> None:
            clear(stream, global_scale)
            search(stream, x, global_scale)

        return launch

    def quantize(self, values: ValueType, matrix: Matrix, is_transposed: bool, source: ScaleSource) -> Launch:
        """Return `launch(stream, x, data, scales, global_scale)`, which takes a given scale last."""
        if source == "find" and matrix.rows * matrix.cols * values.size > _SMALL_TENSOR_BYTES:
            return self._find_scale_and_quantize(values, matrix, is_transposed)
        per_thread = 2 if matrix.blocks > _MANY_BLOCKS else 1
        kernel, grid, threads, padding = self._walk("quantize", values, matrix, is_transposed, per_thread)
        constants = [0.0, matrix.layout, padding, source == "read", source == "find"]
        # An empty tensor still has a scale to write.
        return self._library[kernel].prepare(
            padding + max(grid, 1), threads, last_arguments=constants[1:] if source == "given" else constants
        )

    def quantize_by_search(self, values: ValueType, matrix: Matrix, is_transposed: bool) -> Launch:
        """Return `launch(stream, x, data, scales, global_scale, importance)`. The last may be null."""
        kernel, grid, threads, padding = self._walk("quantize_by_search", values, matrix, is_transposed, 1)
        return self._library[kernel].prepare(padding + grid, threads, last_arguments=[matrix.layout, padding])

    def dequantize(self, values: ValueType, matrix: Matrix) -> Launch:
        """Return `launch(stream, out, data, scales, global_scale)`."""
        kernel, per_thread = self._numbered_kernels[f"dequantize<{values.name}"]
        threads, vectors = self._threads(kernel), matrix.rows * matrix.cols * values.size // _VECTOR_BYTES
        grid = ceil_div(vectors, threads * per_thread)
        return self._library[kernel].prepare(grid, threads, last_arguments=[matrix.layout])

    def scale_sums(self, values: ValueType, padded: Matrix, cols: int) -> Launch:
        """Return `launch(stream, out, sums, bias, scale_a, scale_b)`. `padded` is the shape of the sums."""
        kernel = f"scale_sums<{values.name}>"
        threads = self._threads(kernel)
        grid = ceil_div(padded.rows * padded.cols * values.size, threads * _VECTOR_BYTES)
        return self._library[kernel].prepare(grid, threads, last_arguments=[cols, padded.layout])

    def _walk(
        self, name: str, values: ValueType, matrix: Matrix, is_transposed: bool, per_thread: int
    ) -> tuple[str, int, int, int]:
        """Return a kernel, its thread blocks that convert, their threads, and those that clear padding."""
        kernel = f"{name}<{values.name}, {'ColumnWalk' if is_transposed else f'RowWalk<{per_thread}>'}>"
        threads = self._threads(kernel)
        if is_transposed:
            grid = ceil_div(matrix.rows, _WARP) * ceil_div(matrix.cols // BLOCK, threads // _WARP)
        else:
            grid = ceil_div(matrix.blocks, threads * per_thread)
        return kernel, grid, threads, _padding_thread_blocks(matrix, threads)

    def _find_scale_and_quantize(self, values: ValueType, matrix: Matrix, is_transposed: bool) -> Launch:
        """A launch costs the host more than a tensor of some megabytes costs the GPU, so one beats three."""
        from .._cudaarch import DriverError, call_driver

        search = self.global_scale(values, matrix.rows * matrix.cols)
        convert = self.quantize(values, matrix, is_transposed, "read")

        def in_turn(stream: int, x: int, data: int, scales: int, global_scale: int) -> None:
            search(stream, x, global_scale)
            convert(stream, x, data, scales, global_scale)

        if is_transposed or not (together := self._cooperative_quantize(values, matrix)):
            return in_turn

        def is_capturing(stream: int) -> bool:
            status = ctypes.c_int()
            call_driver("cuStreamIsCapturing", ctypes.c_void_p(stream), ctypes.byref(status))
            return bool(status)

        def launch(stream: int, x: int, data: int, scales: int, global_scale: int) -> None:
            # In a graph, the driver does not check that a cooperative grid fits, and one that does not hangs.
            if stream and is_capturing(stream):
                return in_turn(stream, x, data, scales, global_scale)
            try:
                together(stream, x, data, scales, global_scale)
            except DriverError as error:
                # A stream of a green context has only some of the multiprocessors.
                if error.status != _TOO_LARGE_TO_COOPERATE:
                    raise
                in_turn(stream, x, data, scales, global_scale)

        return launch

    def _cooperative_quantize(self, values: ValueType, matrix: Matrix) -> Launch | None:
        for per_thread in (1, 4):
            kernel = f"find_scale_and_quantize<{values.name}, RowWalk<{per_thread}>>"
            threads = self._threads(kernel)
            grid = ceil_div(matrix.blocks, threads * per_thread)
            if self._can_cooperate and grid <= _COOPERATING_PER_MULTIPROCESSOR * self._multiprocessors:
                constants = [matrix.layout, _padding_thread_blocks(matrix, threads)]
                return self._library[kernel].prepare(
                    grid, threads, cooperative=True, last_arguments=constants
                )
        return None

    def _threads(self, kernel: str) -> int:
        """Each kernel is written for exactly as many threads as its launch bound."""
        return self._library[kernel].max_threads or 1

    @cached_property
    def _numbered_kernels(self) -> dict[str, tuple[str, int]]:
        """Some kernels tell their launch a number through their last template argument.

        This has the name and the number of each that the GPU can run, by the start of its name.
        """
        names = (name.replace("nvfp4::", "") for name in self._library if self._library.can_launch(name))
        found = (re.fullmatch(r"(.*), (\d+)>", name) for name in names)
        return {each[1]: (each[0], int(each[2])) for each in found if each}


def _padding_thread_blocks(matrix: Matrix, threads: int) -> int:
    """Swizzled scales have rows of padding. One thread clears each tile's part of such a row."""
    is_padded = matrix.swizzled and matrix.rows % TILE_ROWS
    return ceil_div(matrix.tiles_across * TILE_ROWS, threads) if is_padded else 0
