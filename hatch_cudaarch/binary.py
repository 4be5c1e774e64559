"""What a built file holds: its fatbins, and the images in each.

cuobjdump lists images but not where one fatbin ends and the next begins, and that decides whether a
translation unit has code for a GPU. So the headers are read here; the tests hold the result to cuobjdump's.
"""

from __future__ import annotations

import os
import re
import struct
from collections.abc import Iterator
from pathlib import Path
from typing import IO, NamedTuple

from .errors import CudaArchError
from .runtime import SUFFIXES, Target, Version

# The magic number, version 1 and a 16-byte header. The size of the entries follows.
_SIGNATURE = struct.pack("<IHH", 0xBA55ED50, 1, 16)
_SIZE = struct.Struct("<Q")
# kind, header size, payload size, ISA minor and major, capability, flags
_ENTRY = struct.Struct("<H2xIQ8xHHI8xQ")
_PTX, _MACHINE_CODE = 1, 2
_SUFFIX_FLAGS = {1 << 20: "a", 1 << 21: "f"}

_ELF = b"\x7fELF"
_ELF_64 = _ELF + b"\2\1"
# ABI version, machine, where the table of sections starts (near the end of the file), flags
_ELF_HEADER = struct.Struct("<8xB9xH20xQI")
_CUDA_MACHINE = 190
_CONTAINERS = (_ELF, b"MZ", b"!<arch>\n", _SIGNATURE)
_CONTENT_SECTIONS = (b".text.", b".nv.global", b".nv.constant")
_LARGEST_EMPTY_IMAGE = 1 << 13
_PTX_HEAD = 1 << 16
_CHUNK = 1 << 20
_LARGEST_SEEK = 1 << 40


class Fatbin(NamedTuple):
    """The images of one translation unit."""

    targets: frozenset[Target]
    ptx_isa: Version | None = None
    is_empty: bool = False
    """It has no kernels and no variables, like the one that linking with nvcc adds."""
    is_loose: bool = False
    """It stands for a .cubin or .ptx file, which holds one image."""


def is_container(start: bytes) -> bool:
    """Whether a file that starts so is a library, object, executable, cubin or bare fatbin."""
    return start.startswith(_CONTAINERS)


def read_fatbins(path: Path) -> list[Fatbin]:
    with path.open("rb") as file:
        return scan_fatbins(file, str(path))


def scan_fatbins(file: IO[bytes], name: str) -> list[Fatbin]:
    """One forward pass in constant memory, so that it also suits a member of an archive."""
    stream = _Stream(file)
    start = stream.peek(_ELF_HEADER.size)
    if not is_container(start):
        return []
    try:
        abi, machine, sections_at, flags = _ELF_HEADER.unpack(start) if start.startswith(_ELF_64) else [0] * 4
        fatbins = [_cubin(stream, abi, flags)] if machine == _CUDA_MACHINE else list(_fatbins(stream))
        if sections_at > file.tell():
            raise EOFError
        return fatbins
    except (EOFError, struct.error):
        raise CudaArchError(
            f"{name} is damaged: it is cut short, or its headers do not add up", "fetch or build it again"
        ) from None


def scan_ptx(file: IO[bytes]) -> list[Fatbin]:
    """Empty for text that does not start as a PTX module must."""
    text = re.sub(rb"//[^\n]*", b"", file.read(_PTX_HEAD))
    pattern = rb"\.version\s+([0-9]{1,2})\.([0-9]{1,2})\s+\.target\s+sm_([0-9]{2,4}[af]?)"
    if not (match := re.search(pattern, text)):
        return []
    target = Target.parse(f"compute_{match[3].decode()}")
    return [Fatbin(frozenset([target]), Version(int(match[1]), int(match[2])), is_loose=True)]


def _cubin(stream: _Stream, abi: int, flags: int) -> Fatbin:
    digits, is_specific = (flags & 0xFF, flags & 0x800) if abi < 8 else (flags >> 8 & 0xFF, flags & 8)
    suffix = "a" if is_specific else ""
    # Since CUDA 13 the flags have no suffix, and they never had `f`. A note has the options of ptxas.
    while stream.skip_past(b"-arch sm_%d" % digits):
        suffix = next((each for each in SUFFIXES[1:] if stream.peek(1) == each.encode()), suffix)
    return Fatbin(frozenset([Target(False, Version.from_digits(digits), suffix)]), is_loose=True)


def _fatbins(stream: _Stream) -> Iterator[Fatbin]:
    while stream.skip_past(_SIGNATURE):
        start = stream.peek(_SIZE.size + _ENTRY.size)
        # Programs that write fatbins hold the signature too, with no entry after it.
        if len(start) < _SIZE.size + _ENTRY.size or start[_SIZE.size + 2 : _SIZE.size + 4] in (
            b"\1\1",
            b"\0\1",
        ):
            fatbin = _fatbin(stream)
            if fatbin.targets:
                yield fatbin


def _fatbin(stream: _Stream) -> Fatbin:
    (remaining,) = _SIZE.unpack(stream.take(_SIZE.size))
    targets, isas, empty = set(), [], []
    while remaining:
        kind, header_size, size, isa_minor, isa_major, digits, flags = _ENTRY.unpack(stream.take(_ENTRY.size))
        if header_size < _ENTRY.size or header_size + size > remaining:
            raise EOFError
        remaining -= header_size + size
        stream.skip(header_size - _ENTRY.size)
        if kind in (_PTX, _MACHINE_CODE):
            suffix = next((suffix for flag, suffix in _SUFFIX_FLAGS.items() if flags & flag), "")
            targets.add(Target(kind == _PTX, Version.from_digits(digits), suffix))
        if kind == _PTX:
            isas.append(Version(isa_major, isa_minor))
        if kind == _MACHINE_CODE:
            image = stream.peek(size) if size <= _LARGEST_EMPTY_IMAGE else b""
            empty.append(image.startswith(_ELF) and not any(name in image for name in _CONTENT_SECTIONS))
        stream.skip(size)
    return Fatbin(frozenset(targets), max(isas, default=None), bool(empty) and all(empty))


class _Stream:
    def __init__(self, file: IO[bytes]) -> None:
        self._file = file
        self._buffer = b""
        self._at = 0

    def _refill(self, size: int = _CHUNK) -> bool:
        more = self._file.read(size)
        self._buffer, self._at = self._buffer[self._at :] + more, 0
        return bool(more)

    def peek(self, size: int) -> bytes:
        if len(self._buffer) - self._at < size:
            self._refill(max(size, _LARGEST_EMPTY_IMAGE))
        return self._buffer[self._at : self._at + size]

    def take(self, size: int) -> bytes:
        data = self.peek(size)
        self.skip(size)
        return data

    def skip(self, size: int) -> None:
        beyond = self._at + size - len(self._buffer)
        if beyond <= 0:
            self._at += size
            return
        # Seeking past the end is no error, so the last byte is read to see that it is there.
        self._file.seek(min(beyond, _LARGEST_SEEK) - 1, os.SEEK_CUR)
        self._buffer, self._at = self._file.read(_LARGEST_EMPTY_IMAGE), 1
        if not self._buffer:
            raise EOFError

    def skip_past(self, marker: bytes) -> bool:
        while (found := self._buffer.find(marker, self._at)) < 0:
            self._at = max(self._at, len(self._buffer) - len(marker))
            if not self._refill():
                return False
        self._at = found + len(marker)
        return True
