"""Count the bytes of a buffer on the GPU."""

import ctypes

from ._cudaarch import load


def histogram(data: bytes) -> list[int]:
    """How often each of the 256 byte values occurs."""
    library = load("_count")
    library.count_bytes.restype = ctypes.c_char_p
    counts = (ctypes.c_ulonglong * 256)()
    if error := library.count_bytes(data, ctypes.c_size_t(len(data)), counts):
        raise RuntimeError(error.decode())
    return list(counts)
