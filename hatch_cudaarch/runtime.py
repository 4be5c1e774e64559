"""Find the GPUs, decide which compiled image runs on each, and load a built library.

hatch-cudaarch copies this file into each wheel as `_cudaarch.py`, beside the manifest `_cudaarch.json`.
So it uses the standard library alone, and takes every fact about GPUs from that manifest.
Importing it touches no GPU.
"""

from __future__ import annotations

import ctypes
import importlib
import json
import re
import sys
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

MANIFEST_NAME = "_cudaarch.json"
MANIFEST_FORMAT = 1

# From the weakest to the strongest: each unlocks all that the ones before it do.
SUFFIXES = ("", "f", "a")


class LoadError(RuntimeError):
    """A library cannot run here. The message says why, and what to do."""

    def __init__(self, headline: str, *details: str) -> None:
        super().__init__("\n  ".join([headline, *details]))


class Version(NamedTuple):
    """A compute capability or a CUDA release."""

    major: int
    minor: int

    @classmethod
    def parse(cls, text: str) -> Version:
        """Read "12", "12.9" or "12.9.86"."""
        match = re.fullmatch(r"([0-9]{1,4})(?:\.([0-9]{1,3})(?:\.[0-9]+)?)?", text.strip())
        if not match:
            raise ValueError(f"not a version: {text!r}")
        return cls(int(match[1]), int(match[2] or 0))

    @classmethod
    def from_digits(cls, number: int) -> Version:
        """Read nvcc's spelling of a capability, in which the last digit is the minor."""
        return cls(*divmod(number, 10))

    @classmethod
    def from_cuda_number(cls, number: int) -> Version:
        """Read the driver's and the headers' spelling of a release: 12090 for 12.9."""
        return cls(number // 1000, number % 1000 // 10)

    @property
    def digits(self) -> str:
        return f"{self.major}{self.minor}"

    def __str__(self) -> str:
        return f"{self.major}.{self.minor}"


class Target(NamedTuple):
    """One image that nvcc can make. Targets sort as machine code in capability order, then PTX."""

    is_ptx: bool
    capability: Version
    suffix: str = ""

    @classmethod
    def parse(cls, text: str) -> Target:
        match = re.fullmatch(r"(sm|compute)_([0-9]+)([af]?)", text)
        if not match:
            raise ValueError(f"not a target: {text!r}")
        return cls(match[1] == "compute", Version.from_digits(int(match[2])), match[3])

    @property
    def digits(self) -> str:
        return self.capability.digits + self.suffix

    def __str__(self) -> str:
        return f"{'compute' if self.is_ptx else 'sm'}_{self.digits}"


@dataclass(frozen=True)
class ArchFacts:
    """What is known of one capability at run time."""

    capability: Version
    family: str = ""
    features: Mapping[str, str] = field(default_factory=dict, hash=False)
    """The weakest suffix that unlocks each feature."""
    shared_memory_per_block: int | None = None
    jetson: bool = False
    shares_code_from_cuda: Version | None = None
    renamed_to: Version | None = None
    known_features: tuple[str, ...] = field(default=(), repr=False)
    """Those of every GPU, so that a misspelt one is an error and not a no."""

    def supports(self, feature: str, suffix: str = SUFFIXES[-1]) -> bool:
        """Whether this GPU has `feature`; with `suffix`, whether code of that suffix may use it."""
        if self.known_features and feature not in self.known_features:
            raise ValueError(
                f'unknown feature "{feature}"; the choices are: {", ".join(self.known_features)}'
            )
        return feature in self.features and SUFFIXES.index(suffix) >= SUFFIXES.index(self.features[feature])


class Compatibility:
    """Which image runs on which GPU, for code that came from CUDA release `cuda`."""

    def __init__(self, arches: Mapping[Version, ArchFacts], cuda: Version | None = None) -> None:
        self.arches = arches
        self.cuda = cuda

    def facts(self, capability: Version) -> ArchFacts:
        """A GPU newer than the facts gets NVIDIA's general rules, and no known GPU's features."""
        return self.arches.get(capability) or ArchFacts(capability, family=f"{capability.major}.x")

    def runs(self, target: Target, capability: Version) -> bool:
        if target.capability == capability:
            return True
        if target.suffix == "a":
            return False
        built, device = self.facts(target.capability), self.facts(capability)
        is_later = capability > target.capability
        if target.suffix == "f":
            return is_later and built.family == device.family and not built.jetson
        if target.is_ptx:
            return is_later
        if capability == built.renamed_to or target.capability == device.renamed_to:
            return True
        shares_from = device.shares_code_from_cuda
        takes_others = not device.jetson or bool(shares_from and self.cuda and self.cuda >= shares_from)
        return is_later and capability.major == target.capability.major and takes_others and not built.jetson

    def best(self, targets: Iterable[Target], capability: Version) -> Target | None:
        """The image that the driver takes: machine code before PTX, then the nearest and most specific."""
        return max(
            (target for target in targets if self.runs(target, capability)),
            key=lambda target: (not target.is_ptx, target.capability, SUFFIXES.index(target.suffix)),
            default=None,
        )

    def unlocks(self, target: Target | None, feature: str) -> bool:
        return target is not None and self.facts(target.capability).supports(feature, target.suffix)


@dataclass(frozen=True)
class Needs:
    """What a library, or a part of one, asks of a GPU."""

    requires: tuple[str, ...] = ()
    prefers: tuple[str, ...] = ()
    only: tuple[Version, ...] = ()
    shared_memory: int | None = None
    optional: bool = False

    @classmethod
    def from_manifest(cls, entry: Mapping[str, Any]) -> Needs:
        only = tuple(map(Version.parse, entry["only"]))
        features = tuple(entry["requires"]), tuple(entry["prefers"])
        return cls(*features, only, entry["shared-memory"], entry["optional"])

    def unmet_by(self, facts: ArchFacts) -> str | None:
        """Why this GPU will not do, as words that follow its name."""
        if self.only and facts.capability not in self.only:
            return f"is not among the capabilities that it is for ({', '.join(map(str, self.only))})"
        if lacking := [feature for feature in self.requires if not facts.supports(feature)]:
            return f"lacks {' and '.join(lacking)}"
        offered = facts.shared_memory_per_block
        if self.shared_memory and offered is None:
            return "has no shared-memory-per-block in the registry"
        if self.shared_memory and offered and offered < self.shared_memory:
            return f"offers {offered:,} bytes of shared memory for a block, not {self.shared_memory:,}"
        return None


class Gpu(NamedTuple):
    """A visible GPU, as the driver reports it. `device` counts as torch and CUDA_VISIBLE_DEVICES do."""

    device: int
    name: str
    capability: str
    shared_memory_per_block: int


class Driver(NamedTuple):
    cuda: Version | None
    """The newest CUDA release that it supports; None where there is no driver."""
    gpus: tuple[Gpu, ...] = ()
    problem: str = ""
    """Why there are no GPUs."""


# CUdevice_attribute, from cuda.h
_CAPABILITY_MAJOR, _CAPABILITY_MINOR, _SHARED_MEMORY_OPT_IN = 75, 76, 97


@cache
def driver() -> Driver:
    """Ask the NVIDIA driver. This makes no context, so it takes no GPU memory."""
    try:
        libcuda = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return Driver(None, problem="no NVIDIA driver is installed (libcuda.so.1 was not found)")

    def call(function: str, *arguments: object) -> None:
        if status := getattr(libcuda, function)(*arguments):
            name = ctypes.c_char_p(f"error {status}".encode())
            libcuda.cuGetErrorName(status, ctypes.byref(name))
            raise OSError(f"the driver answered {function} with {(name.value or b'an error').decode()}")

    def ask(function: str, *arguments: int) -> int:
        answer = ctypes.c_int()
        call(function, ctypes.byref(answer), *arguments)
        return answer.value

    def describe(index: int) -> Gpu:
        handle = ask("cuDeviceGet", index)
        name = ctypes.create_string_buffer(256)
        call("cuDeviceGetName", name, len(name), handle)
        major, minor, shared_memory = (
            ask("cuDeviceGetAttribute", attribute, handle)
            for attribute in (_CAPABILITY_MAJOR, _CAPABILITY_MINOR, _SHARED_MEMORY_OPT_IN)
        )
        return Gpu(index, name.value.decode(errors="replace"), f"{major}.{minor}", shared_memory)

    cuda = None
    try:
        cuda = Version.from_cuda_number(ask("cuDriverGetVersion"))
        call("cuInit", 0)
        found = tuple(describe(index) for index in range(ask("cuDeviceGetCount")))
    except OSError as error:
        return Driver(cuda, problem=str(error))
    return Driver(cuda, found, "" if found else "the driver sees no GPU")


def gpu(device: int = 0) -> Gpu:
    """The visible GPU with this index."""
    found = driver()
    if not 0 <= device < len(found.gpus):
        raise LoadError(f"there is no GPU {device}: {found.problem or f'{len(found.gpus)} are visible'}")
    return found.gpus[device]


@cache
def manifest() -> dict[str, Any]:
    """What was built, from what request and with which toolkit."""
    path = Path(__file__).with_name(MANIFEST_NAME)
    try:
        content: dict[str, Any] = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise LoadError(f"cannot read {path}: {error}", "install the package again") from None
    return content


def arch(capability: str | tuple[int, int]) -> ArchFacts:
    """The facts of a capability, as the registry had them when this wheel was built."""
    version = Version.parse(capability) if isinstance(capability, str) else Version(*capability)
    if version not in _compatibility().arches:
        raise LoadError(f"capability {version} is not in the registry that this wheel was built with")
    return _compatibility().arches[version]


@cache
def supports(feature: str, device: int = 0) -> bool:
    """Whether a visible GPU has a feature. False for a GPU that the wheel's registry did not know."""
    facts = _compatibility().facts(Version.parse(gpu(device).capability))
    return replace(facts, known_features=tuple(manifest()["features"])).supports(feature)


def missing_parts(name: str, device: int = 0) -> dict[str, str]:
    """The parts of a library that have no code for a visible GPU, and why."""
    reasons = {part["name"]: _why_not(part, gpu(device)) for part in _library(name)["parts"]}
    return {part: reason for part, reason in reasons.items() if reason}


@cache
def load(name: str, device: int | None = None) -> Any:
    """Return a library as a module or a `ctypes.CDLL`, or raise `LoadError`.

    It must be able to run on GPU `device`, or by default on every visible GPU.
    """
    library = _library(name)
    for each in driver().gpus if device is None else [gpu(device)]:
        for piece in [library, *(part for part in library["parts"] if not part["optional"])]:
            if reason := _why_not(piece, each):
                raise _uncovered(library, piece, each, reason)
    if library["file"] is None:
        reasons = (f"{capability} {reason}" for capability, reason in library["omitted"].items())
        raise LoadError(
            f"{library['module']} was left out of this wheel, as no GPU asked for can use it", *reasons
        )
    return _open(name)


def _library(name: str) -> dict[str, Any]:
    if manifest()["skipped"]:
        headline = f"{manifest()['project']} was built with HATCH_CUDAARCH_SKIP=1, so it holds no CUDA code"
        raise LoadError(headline, *_rebuild())
    libraries: dict[str, dict[str, Any]] = manifest()["libraries"]
    if name not in libraries:
        raise LoadError(f'there is no library "{name}" here; the choices are: {", ".join(libraries)}')
    return libraries[name]


@cache
def _compatibility() -> Compatibility:
    def version(text: str | None) -> Version | None:
        return Version.parse(text) if text else None

    arches = (
        ArchFacts(
            Version.parse(capability),
            entry["family"],
            entry["features"],
            entry["shared-memory-per-block"],
            entry["jetson"],
            version(entry["shares-code-from-cuda"]),
            version(entry["renamed-to"]),
            tuple(manifest()["features"]),
        )
        for capability, entry in manifest()["arches"].items()
    )
    return Compatibility({facts.capability: facts for facts in arches}, version(manifest()["toolkit"]))


def _unfit(piece: Mapping[str, Any], device: Gpu) -> str | None:
    """Why no build of a library or part could run on this GPU."""
    capability = Version.parse(device.capability)
    known = _compatibility().arches.get(capability)
    # An unknown GPU has the required features if an image that was built with them runs on it.
    features = known.features if known else dict.fromkeys(piece["requires"], "")
    return Needs.from_manifest(piece).unmet_by(
        ArchFacts(capability, "", features, device.shared_memory_per_block)
    )


def _why_not(piece: Mapping[str, Any], device: Gpu) -> str | None:
    if reason := _unfit(piece, device):
        return f"this GPU {reason}"
    image = _compatibility().best(map(Target.parse, piece["targets"]), Version.parse(device.capability))
    if image is None:
        return "the wheel holds no code for this GPU"
    toolkit, supported = Version.parse(manifest()["toolkit"]), driver().cuda
    # Machine code runs on any driver of its toolkit's major release; PTX needs the release itself.
    needed = toolkit if image.is_ptx else Version(toolkit.major, 0)
    if supported and supported < needed:
        return (
            f"{image} needs a driver for CUDA {needed} (this one is for {supported}): update it, or rebuild"
        )
    return None


def _uncovered(library: Mapping[str, Any], piece: Mapping[str, Any], device: Gpu, reason: str) -> LoadError:
    request = manifest()["request"]
    subject = library["module"] if piece is library else f"part {piece['name']} of {library['module']}"
    details = [
        reason,
        f"the wheel holds: {' '.join(piece['targets']) or 'nothing'}",
        f'it was built for "{request["text"]}" ({request["source"]}) with CUDA {manifest()["toolkit"]}',
    ]
    if not _unfit(piece, device):
        capabilities = dict.fromkeys([*request["items"], device.capability])
        details += _rebuild(f'HATCH_CUDAARCH_ARCHES="{";".join(capabilities)}" ', bool(library["torch"]))
    if len(driver().gpus) > 1:
        details.append("to use another GPU alone, set CUDA_VISIBLE_DEVICES or pass load(..., device=N)")
    headline = f"{subject} cannot run on GPU {device.device}, {device.name} (capability {device.capability})"
    return LoadError(headline, *details)


def _rebuild(variables: str = "", with_this_torch: bool = False) -> list[str]:
    isolation = " --no-build-isolation" if with_this_torch else ""
    return [
        f"to rebuild it, run this in the source folder of {manifest()['project']}:",
        f"  {variables}pip install --force-reinstall --no-deps{isolation} .",
    ]


@cache
def _open(name: str) -> Any:
    library = _library(name)
    try:
        if library["torch"]:
            _import_torch(library["module"], library["torch"])
        # The file's own search path fails where its dependencies lie in another site-packages folder.
        for relative in library["preload"]:
            if found := next(
                (path for folder in sys.path if (path := Path(folder, relative)).exists()), None
            ):
                ctypes.CDLL(str(found))
        if library["importable"]:
            return importlib.import_module(library["module"])
        return ctypes.CDLL(str(Path(__file__).parent / library["file"]))
    except (OSError, ImportError) as error:
        raise LoadError(f"cannot load {library['module']}: {error}", _load_remedy(error)) from error


def _load_remedy(error: Exception) -> str:
    if "libcuda.so" in str(error) and driver().problem:
        return driver().problem
    # By name, since uv installs from source without the requirements that a build hook adds.
    if requirements := " ".join(f'"{each}"' for each in manifest()["requirements"]):
        return f"install what it needs: pip install {requirements}"
    return "install the package again with its dependencies"


def _import_torch(module: str, built_with: Mapping[str, str]) -> None:
    torch = importlib.import_module("torch")
    release = ".".join(torch.__version__.split(".")[:2])
    cuda = (torch.version.cuda or "none").split(".")[0]
    if (release, cuda) != (built_with["release"], built_with["cuda"]):
        raise LoadError(
            f"{module} was built for torch {built_with['release']} with CUDA {built_with['cuda']}, "
            f"but this is torch {torch.__version__} with CUDA {torch.version.cuda}",
            "install that torch, or rebuild for this one",
            *_rebuild(with_this_torch=True),
        )
