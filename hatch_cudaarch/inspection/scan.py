"""Find the CUDA code and the manifests in a wheel, a file or a folder."""

from __future__ import annotations

import contextlib
import json
import os
import zipfile
import zlib
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor, as_completed
from functools import partial
from pathlib import Path, PureWindowsPath
from typing import IO, NamedTuple

from ..binary import Fatbin, is_container, scan_fatbins, scan_ptx
from ..errors import CudaArchError
from ..runtime import MANIFEST_FORMAT, MANIFEST_NAME, Needs, Version

MAX_MEMBERS = 200_000
MAX_UNPACKED_BYTES = 32 << 30
# Real binaries shrink about 5 times. Small members may shrink as much as they like.
MAX_RATIO, RATIO_FROM_BYTES = 100, 256 << 20
_MAX_MANIFEST_BYTES = 4 << 20
_PTX = ".ptx"


class Binary(NamedTuple):
    name: str
    fatbins: list[Fatbin]


class Declared(NamedTuple):
    """A library as its manifest tells of it."""

    module: str
    file: str | None
    needs: Needs
    omitted: dict[str, str]
    cuda: Version


class Findings(NamedTuple):
    binaries: list[Binary]
    declared: list[Declared]
    skipped_projects: list[str]


class _File(NamedTuple):
    name: str
    size: int
    open: Callable[[], IO[bytes]]


def scan(path: Path, progress: Callable[[int, int], None]) -> Findings:
    """`progress` gets the bytes done and the bytes in all."""
    try:
        with contextlib.ExitStack() as archives:
            return _scan_files(list(_files(path, archives)), progress)
    except OSError as error:
        raise CudaArchError(f"cannot read {error.filename or path}: {error.strerror or error}") from None
    except (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError, UnicodeDecodeError) as error:
        raise CudaArchError(f"{path} is a damaged or encrypted archive: {error}", "fetch it again") from None


def _scan_files(files: list[_File], progress: Callable[[int, int], None]) -> Findings:
    findings = Findings([], [], [])
    candidates = []
    for file in files:
        with file.open() as stream:
            if file.name.endswith(MANIFEST_NAME):
                _read_manifest(file.name, stream.read(_MAX_MANIFEST_BYTES), findings)
            elif file.name.endswith(_PTX) or is_container(stream.read(8)):
                candidates.append(file)

    def read(file: _File) -> Binary:
        with file.open() as stream:
            is_ptx = file.name.endswith(_PTX)
            return Binary(file.name, scan_ptx(stream) if is_ptx else scan_fatbins(stream, file.name))

    done, total = 0, sum(file.size for file in candidates)
    threads = ThreadPoolExecutor(os.cpu_count())
    try:
        sizes = {
            threads.submit(read, file): file.size for file in sorted(candidates, key=lambda file: -file.size)
        }
        for finished in as_completed(sizes):
            if finished.result().fatbins:
                findings.binaries.append(finished.result())
            done += sizes[finished]
            if done < total:
                progress(done, total)
    finally:
        threads.shutdown(cancel_futures=True)
    return findings._replace(binaries=_with_loose_images_joined(findings.binaries))


def _with_loose_images_joined(binaries: list[Binary]) -> list[Binary]:
    """A program picks among its loose images, so together they are one library."""
    binaries = sorted(binaries, key=lambda binary: binary.name)
    loose = [binary.fatbins[0] for binary in binaries if binary.fatbins[0].is_loose]
    if len(loose) < 2:
        return binaries
    libraries = [binary for binary in binaries if not binary.fatbins[0].is_loose]
    return [*libraries, Binary("the set of loose .cubin and .ptx files", loose)]


def _files(path: Path, archives: contextlib.ExitStack) -> Iterator[_File]:
    if path.is_dir():
        # A link leads to a file that is listed anyway, or out of the folder.
        for file in sorted(each for each in path.rglob("*") if each.is_file() and not each.is_symlink()):
            name = str(file.relative_to(path))
            yield from (
                _members(file, f"{name}/", archives) if file.suffix == ".whl" else [_on_disk(name, file)]
            )
        return
    if path.exists() and not path.is_file():
        raise CudaArchError(f"{path} is not a regular file")
    with path.open("rb") as stream:
        start = stream.read(8)
    if is_container(start) or path.suffix == _PTX:
        yield _on_disk(path.name, path)
    elif start.startswith(b"PK") or path.suffix == ".whl":
        yield from _members(path, "", archives)
    else:
        raise CudaArchError(
            f"{path} is not a wheel, library, object or executable", "unpack any other archive first"
        )


def _on_disk(name: str, path: Path) -> _File:
    return _File(name, path.stat().st_size, lambda: path.open("rb"))


def _members(path: Path, prefix: str, archives: contextlib.ExitStack) -> Iterator[_File]:
    archive = archives.enter_context(zipfile.ZipFile(path))
    members = archive.infolist()
    if len(members) > MAX_MEMBERS or sum(member.file_size for member in members) > MAX_UNPACKED_BYTES:
        raise CudaArchError(
            f"{path} is over the limit of {MAX_MEMBERS:,} files or {MAX_UNPACKED_BYTES >> 30} GiB unpacked"
        )
    for member in members:
        # Windows paths know both kinds of slash, and drives.
        place = PureWindowsPath(member.filename)
        if place.anchor or ".." in place.parts:
            raise CudaArchError(
                f"{path} holds a path that leaves its folder: {member.filename!r}", "do not install it"
            )
        if member.file_size > max(RATIO_FROM_BYTES, MAX_RATIO * member.compress_size):
            raise CudaArchError(
                f"{member.filename!r} in {path} is over the limit: it unpacks to {MAX_RATIO} times its size"
            )
        if member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
            raise CudaArchError(f"{path} is compressed in a way that wheels are not", "unpack it first")
        if not member.is_dir():
            yield _File(prefix + member.filename, member.file_size, partial(archive.open, member))


def _read_manifest(name: str, content: bytes, findings: Findings) -> None:
    try:
        manifest = json.loads(content)
        if manifest["format"] > MANIFEST_FORMAT:
            raise CudaArchError(
                f"{name} has format {manifest['format']}, which is newer", "update hatch-cudaarch"
            )
        if manifest["skipped"]:
            findings.skipped_projects.append(str(manifest["project"]))
        for entry in manifest["libraries"].values():
            file = entry["file"] and os.path.normpath(Path(name).parent / entry["file"])
            needs, cuda = Needs.from_manifest(entry), Version.parse(manifest["toolkit"])
            findings.declared.append(
                Declared(str(entry["module"]), file, needs, dict(entry["omitted"]), cuda)
            )
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        raise CudaArchError(f"{name} is a damaged manifest: {error!r}") from None
