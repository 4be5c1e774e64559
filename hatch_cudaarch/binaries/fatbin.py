"""Find the fatbins in a file, and the images in each.

nvcc makes one fatbin for each source file, and a kernel runs only if its own fatbin has an image for the
GPU. cuobjdump lists images but does not show where a fatbin ends, so the headers are read here. NVIDIA
does not document them, and the tests compare the result with cuobjdump's.
"""

from __future__ import annotations

import re
import struct
from collections.abc import Iterator
from pathlib import Path
from typing import IO, NamedTuple

from ..errors import CudaArchError
from ..runtime.machine import Platform
from ..runtime.targets import SUFFIXES, Target, Version
from .headers import ELF_MACHINE_CUDA, ELF_MAGIC, HEADER_BYTES, PE_MAGIC, ElfHeader, elf_header, platform_of
from .stream import Stream

# A fatbin starts with a magic number, version 1 and a header size of 16. The size of its entries follows.
_SIGNATURE = struct.pack("<IHH", 0xBA55ED50, 1, 16)
_SIZE = struct.Struct("<Q")
# An entry has a kind, a header size, a payload size, the PTX minor and major, a capability and flags.
_ENTRY = struct.Struct("<H2xIQ8xHHI8xQ")
_ENTRY_VERSIONS = (b"\1\1", b"\0\1")
_KIND_PTX, _KIND_CUBIN = 1, 2
_SUFFIX_FLAGS = {1 << 20: "a", 1 << 21: "f"}

_CONTAINER_MAGICS = (ELF_MAGIC, PE_MAGIC, b"!<arch>\n", _SIGNATURE)
_SECTIONS_WITH_CONTENT = (b".text.", b".nv.global", b".nv.constant")
_LARGEST_EMPTY_CUBIN = 1 << 13
_PTX_HEADER_BYTES = 1 << 16


class Fatbin(NamedTuple):
    """The images of one translation unit."""

    targets: frozenset[Target]
    ptx_version: Version | None = None
    is_empty: bool = False
    """True if it has no kernels and no variables, like the fatbin that linking with nvcc adds."""


class Binary(NamedTuple):
    name: str
    fatbins: list[Fatbin]
    platform: Platform | None = None
    is_loose_image: bool = False
    """True for a .cubin or .ptx file. Its one image is listed as a fatbin."""


def is_container(start: bytes) -> bool:
    """Tell from its first bytes whether a file is a library, object, executable, cubin or bare fatbin."""
    return start.startswith(_CONTAINER_MAGICS)


def read_binary(path: Path) -> Binary:
    with path.open("rb") as file:
        return scan_binary(file, str(path))


def scan_binary(file: IO[bytes], name: str) -> Binary:
    stream = Stream(file)
    start = stream.peek(HEADER_BYTES)
    if not is_container(start):
        return Binary(name, [])
    try:
        header = elf_header(start)
        if header and header.machine == ELF_MACHINE_CUDA:
            binary = Binary(name, [_loose_cubin(stream, header)], is_loose_image=True)
        else:
            binary = Binary(name, list(_fatbins(stream)), platform_of(start))
        # The section table is at the end of an ELF file, so a file that was cut short has lost it.
        if header and header.section_table_offset > file.tell():
            raise EOFError
        return binary
    except (EOFError, struct.error):
        headline = f"{name} is damaged: it is cut short, or its headers do not add up"
        raise CudaArchError(headline, "fetch or build it again") from None


def scan_ptx(file: IO[bytes], name: str) -> Binary:
    """Read a .ptx file. Text that does not start like a PTX module holds no image."""
    text = re.sub(rb"//[^\n]*", b"", file.read(_PTX_HEADER_BYTES))
    pattern = rb"\.version\s+([0-9]{1,2})\.([0-9]{1,2})\s+\.target\s+sm_([0-9]{2,4}[af]?)"
    if not (match := re.search(pattern, text)):
        return Binary(name, [])
    target = Target.parse(f"compute_{match[3].decode()}")
    fatbin = Fatbin(frozenset([target]), Version(int(match[1]), int(match[2])))
    return Binary(name, [fatbin], is_loose_image=True)


def _loose_cubin(stream: Stream, header: ElfHeader) -> Fatbin:
    if header.abi_version < 8:
        digits, is_arch_specific = header.flags & 0xFF, header.flags & 0x800
    else:
        digits, is_arch_specific = header.flags >> 8 & 0xFF, header.flags & 8
    suffix = "a" if is_arch_specific else ""
    # The flags never show `f`, and since CUDA 13 not `a` either. A note section records ptxas's options.
    while stream.skip_past(b"-arch sm_%d" % digits):
        suffix = next((each for each in SUFFIXES[1:] if stream.peek(1) == each.encode()), suffix)
    return Fatbin(frozenset([Target(False, Version.from_digits(digits), suffix)]))


def _fatbins(stream: Stream) -> Iterator[Fatbin]:
    while stream.skip_past(_SIGNATURE):
        start = stream.peek(_SIZE.size + _ENTRY.size)
        is_cut_short = len(start) < _SIZE.size + _ENTRY.size
        # A program that writes fatbins also contains the signature, but no entry follows it there.
        has_entry = start[_SIZE.size + 2 : _SIZE.size + 4] in _ENTRY_VERSIONS
        if (is_cut_short or has_entry) and (fatbin := _fatbin(stream)).targets:
            yield fatbin


def _fatbin(stream: Stream) -> Fatbin:
    (remaining,) = _SIZE.unpack(stream.take(_SIZE.size))
    targets, ptx_versions, cubin_is_empty = set(), [], []
    while remaining:
        kind, header_size, size, ptx_minor, ptx_major, digits, flags = _ENTRY.unpack(stream.take(_ENTRY.size))
        if header_size < _ENTRY.size or header_size + size > remaining:
            raise EOFError
        remaining -= header_size + size
        stream.skip(header_size - _ENTRY.size)
        if kind in (_KIND_PTX, _KIND_CUBIN):
            suffix = next((suffix for flag, suffix in _SUFFIX_FLAGS.items() if flags & flag), "")
            targets.add(Target(kind == _KIND_PTX, Version.from_digits(digits), suffix))
        if kind == _KIND_PTX:
            ptx_versions.append(Version(ptx_major, ptx_minor))
        if kind == _KIND_CUBIN:
            cubin_is_empty.append(size <= _LARGEST_EMPTY_CUBIN and _has_no_content(stream.peek(size)))
        stream.skip(size)
    is_empty = bool(cubin_is_empty) and all(cubin_is_empty)
    return Fatbin(frozenset(targets), max(ptx_versions, default=None), is_empty)


def _has_no_content(cubin: bytes) -> bool:
    """A compressed cubin does not start like ELF, and is taken to have content."""
    return cubin.startswith(ELF_MAGIC) and not any(name in cubin for name in _SECTIONS_WITH_CONTENT)
