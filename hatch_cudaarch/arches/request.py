"""Read an architecture list, in any of the spellings of torch, nvcc and CMake."""

from __future__ import annotations

import os
import re
import unicodedata
from collections.abc import Mapping
from typing import NamedTuple

from .. import runtime
from ..errors import CudaArchError, suggest
from ..runtime import Version
from .model import Arch, Registry

VARIABLES = ("HATCH_CUDAARCH_ARCHES", "TORCH_CUDA_ARCH_LIST", "CUDAARCHS")
MAX_LENGTH = 4096

_SEPARATORS = r"""[\s;,\\"'`\[\]\u2018\u2019\u201c\u201d\u3001]+"""
_CAPABILITY = re.compile(
    r"(?:(?P<prefix>sm|compute)[_-]?)?(?P<major>[0-9]{1,4})(?:\.(?P<minor>0+|[1-9][0-9]{0,2}))?"
    r"(?P<suffix>[af]?)(?:-(?P<kind>real|virtual))?"
)
_EXAMPLE = 'write capabilities such as "8.0;9.0a;12.1+PTX", a generation, all, all-major or native'


class Named(NamedTuple):
    """A GPU that the user named."""

    arch: Arch
    suffix: str = ""
    code: bool = True
    ptx: bool = False

    def __str__(self) -> str:
        if not self.code:
            return f"compute_{self.arch.capability.digits}{self.suffix}"
        return f"{self.arch.capability}{self.suffix}{'+PTX' if self.ptx else ''}"


class Group(NamedTuple):
    """A keyword, which stands for those of its members that the toolkit and the library allow."""

    word: str
    members: tuple[Arch, ...]
    one_for_each_major: bool = False

    def __str__(self) -> str:
        return self.word


class Request(NamedTuple):
    text: str
    source: str
    items: tuple[Named | Group, ...]
    faults: tuple[CudaArchError, ...]
    """Kept, not raised, so that they are reported together with the faults that a toolkit shows."""

    @property
    def is_for_this_machine(self) -> bool:
        return any(word.lower().startswith("native") for word in _words(self.text))

    @property
    def where(self) -> str:
        text = " ".join(self.text.split())
        return f' in {self.source}="{text}"' if self.source else f' in "{text}"'


def find_request(registry: Registry, table: str = "", environ: Mapping[str, str] = os.environ) -> Request:
    """The first list that is set and not blank: a variable, the hook's table, or else this machine."""
    for source, text in [*((name, environ.get(name, "")) for name in VARIABLES), ("arches", table)]:
        if _words(text):
            return parse_request(text, registry, source)
    return parse_request("native", registry, "default")


def parse_request(text: str, registry: Registry, source: str = "") -> Request:
    if len(text) > MAX_LENGTH:
        raise CudaArchError(
            f"{source or 'the list'} has {len(text):,} characters; the limit is {MAX_LENGTH:,}"
        )
    where = Request(text, source, (), ()).where
    if not (words := _words(text)):
        raise CudaArchError("the architecture list is empty", _EXAMPLE)
    _refuse_decimal_commas(text, registry, where)
    items: list[Named | Group] = []
    faults = []
    for word in words:
        try:
            items += _parse_word(word, registry, where)
        except CudaArchError as fault:
            faults.append(fault)
    return Request(text.strip(), source, tuple(items), tuple(faults))


def parse_capability(text: str, registry: Registry, where: str = "") -> Version:
    """One capability in any spelling, whether or not the registry knows it."""
    words = _words(text)
    match = _CAPABILITY.fullmatch(words[0].lower()) if len(words) == 1 else None
    found = registry.by_product(text)
    # "5090" and "4090" read as capabilities too, but of no GPU.
    if match and (_capability(match, registry) in registry.arches or match["minor"] or not found):
        return _capability(match, registry)
    if len(found) == 1:
        return found[0].capability
    if found:
        choices = (f"{arch.capability}: {', '.join(arch.products)}" for arch in found)
        raise CudaArchError(f'"{text}"{where} fits more than one GPU', *choices)
    raise CudaArchError(
        f'"{text}"{where} is neither a compute capability nor a product in the registry',
        "`hatch-cudaarch list` shows both; `hatch-cudaarch doctor` shows this machine's",
    )


def parse_gpus(text: str, registry: Registry) -> list[Version]:
    """This machine's GPUs for "native"; else a list of capabilities, or one product."""
    words = _words(text)
    if [word.lower() for word in words] == ["native"]:
        return list(dict.fromkeys(Version.parse(gpu.capability) for gpu in _visible_gpus()))
    _refuse_decimal_commas(text, registry, "")
    is_list = words and all(_CAPABILITY.fullmatch(word.lower()) for word in words)
    return [parse_capability(word, registry) for word in (words if is_list else [text])]


def parse_cuda(text: str) -> Version:
    try:
        return Version.parse(str(text))
    except ValueError:
        raise CudaArchError(f'"{text}" is not a CUDA release', 'write one such as "12.9" or "13.0"') from None


def _words(text: str) -> list[str]:
    visible = "".join(c for c in unicodedata.normalize("NFKC", text) if unicodedata.category(c) != "Cf")
    joined = "+".join(piece.strip() for piece in visible.split("+"))
    return [word for word in re.split(_SEPARATORS, joined) if word]


def _refuse_decimal_commas(text: str, registry: Registry, where: str) -> None:
    for match in re.finditer(r"(?<![\w.])([0-9]{1,2}),([0-9])(?![0-9.])", text):
        capability = Version(int(match[1]), int(match[2]))
        if capability in registry.arches:
            raise CudaArchError(
                f'"{match[0]}"{where} could be one capability or two',
                f'write "{capability}" for one, or "{match[1]}.0;{match[2]}.0" for two',
            )


def _parse_word(word: str, registry: Registry, where: str) -> list[Named] | list[Group]:
    name = word.lower().removesuffix("+ptx")
    with_ptx = name != word.lower()
    if name == "native":
        return _native(registry, with_ptx)
    if name in ("all", "all-major"):
        return [Group(name, tuple(registry.arches.values()), name == "all-major")]
    if members := registry.generations().get(name.removesuffix("+tegra")):
        wanted = [arch for arch in members if arch.jetson or not name.endswith("+tegra")]
        return [Group(word, tuple(wanted))]
    if not (match := _CAPABILITY.fullmatch(name)):
        raise CudaArchError(f'cannot read "{word}"{where}', _hint(name, registry))

    capability = _capability(match, registry)
    arch, suffix = registry.arch(capability, where), match["suffix"]
    if not registry.has_suffix(arch, suffix, None):
        spellings = " or ".join(f"{capability}{each}" for each in ("", *arch.suffixes))
        raise CudaArchError(
            f'"{word}"{where}: capability {capability} has no "{suffix}" target', f"write {spellings}"
        )
    ptx_only = match["prefix"] == "compute" or match["kind"] == "virtual"
    # As in CMake, bare digits ask for both code and PTX.
    bare = not (match["prefix"] or match["minor"] or match["kind"]) and capability.digits == match["major"]
    return [Named(arch, suffix, code=not ptx_only, ptx=ptx_only or with_ptx or bare)]


def _capability(match: re.Match[str], registry: Registry) -> Version:
    number = int(match["major"])
    if match["minor"]:
        return Version(number, int(match["minor"]))
    # YAML turns 12.0 into 12, and nobody means 1.2 by it.
    is_major = not match["prefix"] and number <= max(registry.arches).major + 1
    return Version(number, 0) if is_major else Version.from_digits(number)


def _visible_gpus() -> tuple[runtime.Gpu, ...]:
    driver = runtime.driver()
    if not driver.gpus:
        raise CudaArchError(
            f'"native" needs a GPU, and there is none: {driver.problem}',
            'name the GPUs instead, for example TORCH_CUDA_ARCH_LIST="9.0;12.1",',
            'or arches = ["9.0", "12.1"] in [tool.hatch.build.hooks.cudaarch]',
            "`hatch-cudaarch list` shows the capability of each product",
        )
    return driver.gpus


def _native(registry: Registry, with_ptx: bool) -> list[Named]:
    return [
        Named(registry.arch(Version.parse(gpu.capability), f" of GPU {gpu.device}, {gpu.name}"), ptx=with_ptx)
        for gpu in _visible_gpus()
    ]


def _hint(name: str, registry: Registry) -> str:
    if near := re.fullmatch(r"([0-9]+)[._]([0-9])[._-]?([af]?)[+_-]?(ptx)?\.?", name):
        return f'did you mean "{near[1]}.{near[2]}{near[3]}{"+PTX" if near[4] else ""}"?'
    if len(found := registry.by_product(name)) == 1:
        return f"that product has capability {found[0].capability}: write that"
    hint = suggest(name, ["all", "all-major", "native", *registry.generations()])
    return hint if hint.endswith("?") else _EXAMPLE
