"""One library's table: its sources, parts, flags and needs."""

from __future__ import annotations

import glob
import os
import re
import shlex
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ..arches.model import Registry, check_features
from ..arches.request import Group, parse_request
from ..errors import CudaArchError, raise_together, suggest
from ..runtime import Needs, Version
from ..tables import Table, is_scalar
from ..variables import setting

BINDINGS = ("c", "python", "torch")
LANGUAGES = {".cu": "cuda", ".cpp": "c++", ".cc": "c++", ".cxx": "c++", ".c": "c"}
OLDEST_ABI3 = Version(3, 10)

_SHARED_KEYS = ("sources", "defines", "requires", "prefers", "only", "optional", "shared-memory")
PART_KEYS = ("name", *_SHARED_KEYS)
LIBRARY_KEYS = (
    *_SHARED_KEYS,
    *("binding", "abi3", "include-dirs", "nvcc-flags", "cxx-flags", "link", "link-flags", "parts"),
)

_REFUSED_NVCC_FLAGS = {
    r"-arch|--gpu-architecture|-code|--gpu-code|-gencode|--generate-code": (
        "the hook chooses targets: use arches, or requires, prefers and only"
    ),
    r"-ccbin|--compiler-bindir": "set CXX to choose the host compiler",
    r"-dc|--device-c|-dlto|--dlink-time-opt|(-rdc|--relocatable-device-code)(?![= ]false)": (
        "separate device compilation is not supported: #include device functions where they are called"
    ),
}
_MISSING_FILES = "for a git submodule, run `git submodule update --init`; an sdist must include it too"


@dataclass(frozen=True)
class Part:
    """Sources that share targets. A library's own sources are its first part, which has no name."""

    name: str
    sources: tuple[str, ...]
    defines: Mapping[str, str]
    needs: Needs


@dataclass(frozen=True)
class Library:
    module: str
    base: Path
    """The folder that its paths start from."""
    parts: tuple[Part, ...]
    binding: str
    abi3: Version | None
    include_dirs: tuple[Path, ...]
    nvcc_flags: tuple[str, ...]
    cxx_flags: tuple[str, ...]
    link: tuple[str, ...]
    link_flags: tuple[str, ...]

    @property
    def name(self) -> str:
        return self.module.rpartition(".")[2]

    @property
    def package(self) -> str:
        return self.module.rpartition(".")[0]


def read_libraries(
    owner: Table, path: str, package: str, base: Path, registry: Registry
) -> Iterator[Library]:
    for name, data in _with_dots_restored(owner.table("libraries").data):
        table = Table(data, f'[{path}."{name}"]', LIBRARY_KEYS)
        if not all(piece.isidentifier() and piece.isascii() for piece in name.split(".")):
            raise CudaArchError(f"{table.where} must be named like a module", 'for example "mypkg._ops"')
        yield _library(f"{package}.{name}".lstrip("."), table, base, registry)


def _with_dots_restored(libraries: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    """TOML reads an unquoted [libraries.mypkg._ops] as table _ops inside table mypkg."""
    for name, data in libraries.items():
        nested = isinstance(data, dict) and data and not set(data) & set(LIBRARY_KEYS)
        if nested and all(isinstance(value, dict) for value in data.values()):
            yield from ((f"{name}.{inner}", value) for inner, value in _with_dots_restored(data))
        else:
            yield name, data


def _library(module: str, table: Table, base: Path, registry: Registry) -> Library:
    binding = table.text("binding", "c")
    if binding not in BINDINGS:
        raise table.error("binding", f'is "{binding}"', suggest(binding, BINDINGS))
    entries = table.data.get("parts", [])
    if not isinstance(entries, list):
        raise table.error(
            "parts", "must be a list of tables", "write its header in double brackets: [[...parts]]"
        )
    parts: list[Part] = []
    for number, entry in enumerate(entries, 1):
        part = Table(entry, f"part {number} of {table.where}", PART_KEYS)
        name = part.text("name", str(number))
        if not re.fullmatch(r"\w+", name, re.ASCII) or name in (earlier.name for earlier in parts):
            raise part.wrong_type("name", "unique, and of letters, digits and underscores")
        parts.append(_part(name, part, base, registry))
    # A wildcard of the library may match a part's file, which is the part's all the same.
    claimed = frozenset(source for part in parts for source in part.sources)
    own = _part("", table, base, registry, claimed)
    if not own.sources:
        raise table.error("sources", "names only files of its parts", "keep at least one that every GPU gets")
    return Library(
        module=module,
        base=base,
        parts=(own, *parts),
        binding=binding,
        abi3=_abi3(table, binding),
        include_dirs=tuple(_include_dir(table, name, base) for name in table.texts("include-dirs")),
        nvcc_flags=_nvcc_flags(table),
        cxx_flags=_flags(table, "cxx-flags"),
        link=tuple(_link_name(table, name) for name in table.texts("link")),
        link_flags=_flags(table, "link-flags"),
    )


def _part(
    name: str, table: Table, base: Path, registry: Registry, claimed: frozenset[str] = frozenset()
) -> Part:
    if not (patterns := table.texts("sources")):
        raise table.error("sources", "must name at least one file", 'for example sources = ["csrc/*.cu"]')
    found = dict.fromkeys(source for pattern in patterns for source in _sources(table, pattern, base))
    requires, prefers = table.texts("requires"), table.texts("prefers")
    check_features([*requires, *prefers], registry.features, f" in {table.where}")
    needs = Needs(
        requires, prefers, _only(table, registry), table.count("shared-memory"), table.flag("optional")
    )
    return Part(name, tuple(source for source in found if source not in claimed), _defines(table), needs)


def _sources(table: Table, pattern: str, base: Path) -> list[str]:
    pattern = pattern.replace("\\", "/")
    matches = [pattern] if (base / pattern).is_file() else glob.glob(pattern, root_dir=base, recursive=True)  # noqa: PTH207
    sources = sorted(os.path.normpath(match) for match in matches if Path(match).suffix in LANGUAGES)
    if not sources:
        folder = (base / pattern).parent
        beside = sorted(str(Path(pattern).with_name(path.name)) for path in folder.glob("*.c*"))[:50]
        raise table.error(
            "sources",
            f'has "{pattern}", which matches no {", ".join(LANGUAGES)} file in {base}',
            suggest(pattern, beside) if beside else _MISSING_FILES,
        )
    for source in sources:
        if re.search(r'["\\,\n]', source):
            raise table.error(
                "sources", f"matches {source!r}", "nvcc cannot take quotes, commas or backslashes: rename it"
            )
    return sources


def _include_dir(table: Table, name: str, base: Path) -> Path:
    def variable(match: re.Match[str]) -> str:
        if not (value := setting(match[1] or match[2])):
            raise table.error(
                "include-dirs", f'has "{name}", and {match[1] or match[2]} is not set', "export it"
            )
        return value

    folder = base / Path(re.sub(r"\$\{(\w+)\}|\$(\w+)", variable, name.replace("\\", "/"))).expanduser()
    if not folder.is_dir() or all(entry.name == ".git" for entry in folder.iterdir()):
        raise table.error("include-dirs", f'has "{name}", but {folder} is missing or empty', _MISSING_FILES)
    return folder


def _only(table: Table, registry: Registry) -> tuple[Version, ...]:
    if "only" not in table:
        return ()
    request = parse_request(";".join(table.texts("only")), registry, "only")
    raise_together(request.faults)
    arches = (
        arch for item in request.items for arch in (item.members if isinstance(item, Group) else [item.arch])
    )
    if any(not isinstance(item, Group) and item.suffix for item in request.items):
        raise table.error(
            "only", "takes capabilities without a suffix", "ask for the feature with `requires`"
        )
    return tuple(sorted({arch.capability for arch in arches}))


def _defines(table: Table) -> dict[str, str]:
    if isinstance(table.data.get("defines"), dict):
        given = table.data["defines"]
    else:
        pairs = (text.removeprefix("-D").partition("=") for text in table.texts("defines"))
        given = {name: value if equals else 1 for name, equals, value in pairs}
    defines = {}
    for name, value in given.items():
        if value is False:
            raise table.error(
                "defines", f"sets {name} to false, which #ifdef would take as set", "write 0, or remove it"
            )
        text = "1" if value is True else str(value)
        is_line = (value is True or is_scalar(value)) and not re.search(r"[\r\n\0]|\\\s*$", text)
        if not is_line or not re.fullmatch(r"[A-Za-z_]\w*(\([\w, .]*\))?", name, re.ASCII):
            raise table.error("defines", f"has {name} = {value!r}", "give a C name, and a value on one line")
        defines[name] = text
    return defines


def _flags(table: Table, key: str) -> tuple[str, ...]:
    """An item is one argument, unless it is plainly several: "-O3 -g", or "-Xptxas -v"."""
    flags: list[str] = []
    for item in table.texts(key):
        is_several = re.match(r"\s*(-[\w+-]+\s+\S|-[^\s\"']*\s+-)", item) and not re.match(
            r"-[IL]\S+\s+[^-]", item
        )
        try:
            flags += shlex.split(item) if is_several else [item.strip()]
        except ValueError as error:
            raise table.error(key, f"has {item!r}: {error}") from None
    return tuple(filter(None, flags))


def _nvcc_flags(table: Table) -> tuple[str, ...]:
    flags = _flags(table, "nvcc-flags")
    for index, flag in enumerate(flags):
        for pattern, remedy in _REFUSED_NVCC_FLAGS.items():
            if re.match(rf"({pattern})($|[= ])", " ".join(flags[index : index + 2])):
                raise table.error("nvcc-flags", f'holds "{flag}"', remedy)
    return flags


def _link_name(table: Table, name: str) -> str:
    if not re.fullmatch(r"\w[\w+.-]*", name) or ".so" in name:
        raise table.error(
            "link", f'holds "{name}"', 'give the bare name, "cublasLt" for libcublasLt.so; see link-flags'
        )
    return name


def _abi3(table: Table, binding: str) -> Version | None:
    value = table.data.get("abi3", False)
    if value is False:
        return None
    if binding == "c":
        raise table.error(
            "abi3", 'has no meaning for binding = "c"', "remove it: that wheel suits every Python"
        )
    oldest = OLDEST_ABI3 if value is True else table.version("abi3")
    if oldest.major != 3 or oldest < Version(3, 2):
        raise table.wrong_type("abi3", 'true, or a Python version in quotes such as "3.10"')
    return oldest
