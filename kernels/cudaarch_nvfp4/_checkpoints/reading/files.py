"""Find a checkpoint's files, in a folder or on the Hugging Face Hub, and read single tensors from them."""

from __future__ import annotations

import json
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple

import torch
from torch import Tensor

_WEIGHT_NAMES = ("model", "diffusion_pytorch_model")


@dataclass
class Folder:
    """A local folder, or else a repository of the Hub, from which only the files that are asked for come."""

    source: str
    subfolder: str = ""
    hub_options: dict[str, Any] = field(default_factory=dict)

    def __str__(self) -> str:
        return str(Path(self.source, self.subfolder))

    def find(self, name: str) -> Path | None:
        if Path(self.source).is_dir():
            path = Path(self.source, self.subfolder, name)
            return path if path.is_file() else None
        from huggingface_hub import errors, hf_hub_download

        try:
            return Path(
                hf_hub_download(self.source, str(PurePosixPath(self.subfolder, name)), **self.hub_options)
            )
        except errors.HFValidationError:
            raise FileNotFoundError(
                f"{self.source} is neither a folder nor the name of a model on the Hub"
            ) from None
        except errors.EntryNotFoundError:
            return None

    def read_json(self, name: str) -> dict[str, Any] | None:
        path = self.find(name)
        return None if path is None else parse_json(path.read_bytes(), str(path))

    def weight_files(self, variant: str | None = None) -> list[Path]:
        infix = f".{variant}" if variant else ""
        for name in _WEIGHT_NAMES:
            if single := self.find(f"{name}{infix}.safetensors"):
                return [single]
            if index := self.read_json(f"{name}.safetensors.index{infix}.json"):
                shards = {
                    shard: self.find(shard) for shard in sorted(set(index.get("weight_map", {}).values()))
                }
                if missing := [shard for shard, path in shards.items() if path is None]:
                    raise FileNotFoundError(f"{self} lacks the shards {listed(missing)}: download it again")
                return [path for path in shards.values() if path]
        names = " or ".join(f"{name}{infix}.safetensors" for name in _WEIGHT_NAMES)
        raise FileNotFoundError(
            f"{self} has no {names}, whole or in shards: for another such file pass variant= or use "
            "load_checkpoint, and for other formats load the model as usual and call quantize_model"
        )


def parse_json(text: str | bytes, origin: str) -> dict[str, Any]:
    try:
        parsed = json.loads(text)
    except ValueError as error:
        raise ValueError(f"{origin} is not valid JSON ({error}): mend it, or download it again") from None
    if not isinstance(parsed, dict):
        raise ValueError(f"{origin} must hold a JSON object, not {type(parsed).__name__}")
    return parsed


def listed(names: Iterable[str], most: int = 5) -> str:
    first = sorted(names)
    return ", ".join(first[:most]) + (f" and {len(first) - most} more" if len(first) > most else "")


class Header(NamedTuple):
    dtype: str
    """This is the name that safetensors gives it, such as "BF16"."""
    shape: torch.Size


class TensorFiles(Mapping[str, Tensor]):
    """The tensors of all shards. Each is read when it is asked for, and none is kept."""

    def __init__(self, paths: Iterable[Path], closing: ExitStack) -> None:
        from safetensors import SafetensorError, safe_open

        self.headers: dict[str, Header] = {}
        self.metadata: dict[str, str] = {}
        self._files: dict[str, Any] = {}
        for path in paths:
            try:
                # The pages of a mapped file would count as memory for as long as it is open.
                file: Any = closing.enter_context(safe_open(path, framework="pt", backend="pread"))
            except SafetensorError as error:
                raise ValueError(
                    f"{path} is not a whole safetensors file ({error}): download it again"
                ) from None
            self.metadata |= file.metadata() or {}
            for key in file.keys():  # noqa: SIM118
                if key in self._files:
                    raise ValueError(f"{key} is in two shards, one of them {path}: download them again")
                part = file.get_slice(key)
                self._files[key], self.headers[key] = (
                    file,
                    Header(part.get_dtype(), torch.Size(part.get_shape())),
                )

    def __getitem__(self, key: str) -> Tensor:
        tensor: Tensor = self._files[key].get_tensor(key)
        return tensor

    def __contains__(self, key: object) -> bool:
        return key in self._files

    def __iter__(self) -> Iterator[str]:
        return iter(self._files)

    def __len__(self) -> int:
        return len(self._files)
