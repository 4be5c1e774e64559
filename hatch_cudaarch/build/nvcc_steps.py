"""The steps that `nvcc --dryrun` lists, and which must wait for which."""

from __future__ import annotations

import re
import shlex
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

from ..errors import CudaArchError
from .toolkit import read_variables

# With --threads, each step is listed with a redirection of its output.
_THREAD_LOGS = re.compile(r" > .*_stdout 2>.*_stderr\s*$")
_MAKES_ID = "--gen_module_id_file"
_ID_FILE = "--module_id_file_name"


@dataclass(eq=False)
class Step:
    command: list[str]
    after: list[Step] = field(default_factory=list)
    target: str = ""
    """Such as "90a"; empty on the host side."""

    @cached_property
    def kind(self) -> str:
        tool = Path(self.command[0]).name
        if tool in ("cudafe++", "cicc"):
            return "parse"
        if tool == "ptxas":
            return "assemble"
        if self.is_host_compiler:
            return "preprocess" if "-E" in self.command else "compile"
        return "other"

    @property
    def is_host_compiler(self) -> bool:
        return "-x" in self.command and any(word.endswith("host.rsp") for word in self.command)

    @property
    def output(self) -> str | None:
        return self._value("-o")

    @property
    def module_id_file(self) -> str | None:
        """Both sides put a name for the translation unit into their private symbols, and share it here."""
        return self._value(_ID_FILE) if self.kind == "parse" else None

    @cached_property
    def makes_module_id(self) -> bool:
        return _MAKES_ID in self.command

    def making_own_module_id(self, file: str) -> list[str]:
        at = self.command.index(_ID_FILE)
        return [*self.command[:at], _MAKES_ID, _ID_FILE, file, *self.command[at + 2 :]]

    def _value(self, option: str) -> str | None:
        return self.command[self.command.index(option) + 1] if option in self.command else None


def read_steps(dryrun: str) -> list[Step]:
    variables = read_variables(dryrun)
    steps: list[Step] = []
    producers: dict[str | None, Step] = {}
    barrier: list[Step] = []
    for line in re.findall(r"(?m)^#\$ (?!\w+=|rm |-- )(.+)$", dryrun):
        try:
            program, *arguments = shlex.split(_THREAD_LOGS.sub("", line))
        except ValueError:
            raise CudaArchError(
                "nvcc made a command with unbalanced quotes: check nvcc-flags", line
            ) from None
        program = re.sub(r"^\$(\w+)", lambda match: variables.get(match[1], match[0]), program)
        step = Step([program, *arguments])
        if step.kind in ("preprocess", "parse", "assemble"):
            inputs = [producers[argument] for argument in arguments if argument in producers]
            step.after = [*barrier, *inputs]
            if found := re.search(r"(?:^| )-arch[ =](?:sm|compute)_(\w+)", " ".join(arguments)):
                for each in (step, *inputs):
                    each.target = found[1]
            producers[step.output] = step
        else:
            # What is not known to be independent keeps nvcc's order.
            step.after, barrier = list(steps), [step]
        steps.append(step)
    return steps
