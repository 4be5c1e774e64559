"""Version numbers, and the targets that nvcc compiles for."""

import re
from typing import NamedTuple

# Each suffix unlocks every feature that the ones before it unlock, and runs on fewer GPUs.
SUFFIXES = ("", "f", "a")


class Version(NamedTuple):
    """A major and a minor number, such as a compute capability or a CUDA release."""

    major: int
    minor: int

    @classmethod
    def parse(cls, text: str) -> "Version":
        """Read "12", "12.9" or "12.9.86"."""
        match = re.fullmatch(r"([0-9]{1,4})(?:\.([0-9]{1,3})(?:\.[0-9]+)?)?", text.strip())
        if not match:
            raise ValueError(f"not a version: {text!r}")
        return cls(int(match[1]), int(match[2] or 0))

    @classmethod
    def from_digits(cls, number: int) -> "Version":
        """Read nvcc's spelling of a capability, in which 121 means 12.1."""
        return cls(*divmod(number, 10))

    @classmethod
    def from_cuda_number(cls, number: int) -> "Version":
        """Read the driver's spelling of a CUDA release, in which 12090 means 12.9."""
        return cls(number // 1000, number % 1000 // 10)

    @property
    def digits(self) -> str:
        return f"{self.major}{self.minor}"

    def __str__(self) -> str:
        return f"{self.major}.{self.minor}"


class Target(NamedTuple):
    """One image in a fatbin: a cubin such as `sm_121a`, or PTX such as `compute_90`.

    Targets sort with the cubins first, in order of capability.
    """

    is_ptx: bool
    capability: Version
    suffix: str = ""

    @classmethod
    def parse(cls, text: str) -> "Target":
        match = re.fullmatch(r"(sm|compute)_([0-9]+)([af]?)", text)
        if not match:
            raise ValueError(f"not a target: {text!r}")
        return cls(match[1] == "compute", Version.from_digits(int(match[2])), match[3])

    @property
    def digits(self) -> str:
        return self.capability.digits + self.suffix

    def __str__(self) -> str:
        return f"{'compute' if self.is_ptx else 'sm'}_{self.digits}"
