"""The plain compiler command for each source file."""

from __future__ import annotations

import os
import re
import zlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from urllib.parse import quote

from ..arches.formats import gencode_flags
from ..arches.model import Registry
from ..runtime import Target
from ..variables import words_of
from . import glibc
from .bindings import Binding
from .dependencies import extra_include_dirs
from .host import HostCompiler
from .library import LANGUAGES, Library
from .macros import macro_header
from .path_names import PathNames
from .plan import LibraryPlan
from .toolkit import Toolkit

HEADER_NAME = "cudaarch_macros.h"
_STANDARD = re.compile(r"--?std[= ](c|gnu)\+\+(\w+)")
_DRAFT_YEARS = {"98": 0, "0x": 11, "1y": 14, "1z": 17, "2a": 20, "2b": 23, "2c": 26}


@dataclass(frozen=True)
class Context:
    """What the sources of one library share. They compile in its base folder, by relative paths."""

    plan: LibraryPlan
    binding: Binding
    toolkit: Toolkit
    host: HostCompiler

    @property
    def library(self) -> Library:
        return self.plan.library

    @cached_property
    def system_dirs(self) -> dict[str, Path]:
        from_pip = {
            f"nvidia/{index}": folder for index, folder in enumerate(extra_include_dirs(self.toolkit))
        }
        return self.binding.include_dirs | from_pip

    @cached_property
    def own_dirs(self) -> list[Path]:
        base = self.library.base
        return [
            folder.relative_to(base) if folder.is_relative_to(base) else folder
            for folder in self.library.include_dirs
        ]

    @cached_property
    def names(self) -> PathNames:
        outside = (
            (f"include/{index}", folder) for index, folder in enumerate(self.own_dirs) if folder.is_absolute()
        )
        return PathNames(
            [
                (".", self.library.base.resolve()),
                ("cuda", f"{self.toolkit.variables['_HERE_']}/.."),
                ("cuda", self.toolkit.root),
                *(("cuda-cccl", folder) for folder in self.toolkit.cccl_dirs[:1]),
                *([("cudart", self.toolkit.runtime_root)] if self.toolkit.runtime_root else []),
                *outside,
                *self.system_dirs.items(),
            ]
        )

    def units(self, registry: Registry) -> Iterator[Unit]:
        for planned in self.plan.built_parts:
            header = macro_header(self.plan, planned, registry, self.toolkit.version)
            for source in planned.part.sources:
                yield Unit(self, planned.part.name, source, planned.targets, header)


@dataclass(frozen=True, eq=False)
class Unit:
    context: Context
    part: str
    source: str
    targets: tuple[Target, ...]
    header: str

    @property
    def language(self) -> str:
        return LANGUAGES[Path(self.source).suffix]

    @property
    def is_cuda(self) -> bool:
        return self.language == "cuda"

    @property
    def host(self) -> HostCompiler:
        return self.context.toolkit.host if self.is_cuda else self.context.host

    @property
    def glibc_wrapper(self) -> str | None:
        return glibc.wrapper_header(self.context.toolkit.version) if self.is_cuda else None

    def prepare(self, folder: Path) -> list[str]:
        """Write what the command reads into `folder`, and return the command."""
        folder.mkdir()
        (folder / HEADER_NAME).write_text(self.header, encoding="utf-8")
        if self.glibc_wrapper:
            wrapper = folder / "glibc" / glibc.WRAPPED_HEADER
            wrapper.parent.mkdir(parents=True)
            wrapper.write_text(self.glibc_wrapper, encoding="utf-8")
        # nvcc splits its options at commas and pastes them into shell lines; a response file is spared both.
        flags = [
            *self.host_flags(folder),
            *self.context.names.prefix_map_flags(),
            f"-ffile-prefix-map={folder}=build",
        ]
        escaped = (re.sub(r"""([\s\\'"])""", r"\\\1", flag) for flag in flags)
        (folder / "host.rsp").write_bytes(os.fsencode("\n".join(escaped)))
        return self.command(folder)

    def host_flags(self, folder: Path) -> list[str]:
        context = self.context
        # Else the static variables of inline functions are shared with every other copy in the process.
        private_statics = context.library.binding == "c" and self.host.is_gcc and self.language != "c"
        return [
            *self.host.flags,
            *("-fPIC", "-pipe"),
            *(["-fno-gnu-unique"] if private_statics else []),
            # The pool sets this much aside for torch's headers, so collecting garbage only costs time.
            *(["--param=ggc-min-heapsize=2097152"] if context.binding.torch and self.host.is_gcc else []),
            *context.binding.host_flags,
            *("-include", str(folder / HEADER_NAME)),
            *self._include_flags(folder),
        ]

    def _include_flags(self, folder: Path) -> list[str]:
        """nvcc adds its own folders, after these."""
        context, toolkit = self.context, self.context.toolkit
        runtime = [toolkit.runtime_root / "include"] if self.is_cuda and toolkit.runtime_root else []
        system_dirs = [
            *(toolkit.cccl_dirs if self.is_cuda else toolkit.include_dirs),
            *context.system_dirs.values(),
            *([folder / "glibc"] if self.glibc_wrapper else []),
        ]
        return [
            *(f"-I{path}" for path in [*context.own_dirs, *runtime]),
            # A folder that is given both ways counts as a system one, and would come after nvcc's.
            *(word for path in system_dirs if path not in runtime for word in ("-isystem", str(path))),
        ]

    def command(self, folder: Path) -> list[str]:
        source = f"./{self.source}" if self.source.startswith(("-", "@")) else self.source
        files = ["-c", source, "-o", str(object_in(folder))]
        return [*(self._nvcc(folder) if self.is_cuda else self._host_compiler(folder)), *files]

    def _host_compiler(self, folder: Path) -> list[str]:
        own = self.context.library.cxx_flags
        if self.language == "c":
            flags = [*words_of("CFLAGS"), *(flag for flag in own if not _STANDARD.fullmatch(flag))]
        else:
            flags = _with_standard([*words_of("CXXFLAGS"), *own], self.context.binding)
        return [str(self.host.path), f"@{folder}/host.rsp", "-O3", "-DNDEBUG", *flags, "-x", self.language]

    def _nvcc(self, folder: Path) -> list[str]:
        library, binding, toolkit = self.context.library, self.context.binding, self.context.toolkit
        # Names of private symbols hold a hash of the source's full path and a random number: fix both.
        identity = quote(os.fsencode(f"{library.name}/{self.part}/{self.source}"))
        path_name = f"--orig_src_path_name={identity}"
        seed = [f"--frandom-seed={zlib.crc32(identity.encode())}"] if toolkit.has_random_seed else []
        sets_level = any(re.match(r"-O|--optimize", flag) for flag in library.nvcc_flags)
        return [
            str(toolkit.nvcc),
            *self.host.nvcc_flags,
            *("-Xcompiler", f'"@{folder}/host.rsp"'),
            *("--keep", "--keep-dir", str(folder)),
            *("-Xcudafe", path_name, "-Xcicc", path_name, *seed),
            *gencode_flags(self.targets),
            *([] if sets_level else ["-O3"]),
            *binding.nvcc_flags,
            *_with_standard(library.nvcc_flags, binding),
        ]


def object_in(folder: Path) -> Path:
    return folder / "unit.o"


def _with_standard(flags: Sequence[str], binding: Binding) -> list[str]:
    """One -std: the user's, raised to what the binding's headers need."""
    dialect, year = "c", binding.standard
    others = []
    words = iter(flags)
    for word in words:
        flag = f"{word}={next(words, '')}" if word in ("-std", "--std") else word
        if (match := _STANDARD.fullmatch(flag)) and (match[2].isdigit() or match[2] in _DRAFT_YEARS):
            dialect = match[1]
            year = max(
                _DRAFT_YEARS[match[2]] if match[2] in _DRAFT_YEARS else int(match[2]), binding.oldest_standard
            )
        else:
            others.append(flag)
    return [f"-std={dialect}++{year or 3:02}", *others]
