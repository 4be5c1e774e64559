"""Strict, typed reading of TOML tables, for the registry and the hook's settings."""

from __future__ import annotations

import re
import sys
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from .errors import CudaArchError, suggest
from .runtime import Version

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

MAX_FILE_BYTES = 1 << 20


def read_toml(path: Path) -> dict[str, Any]:
    """Floats stay text, so that an unquoted 12.10 is not taken for 12.1."""
    try:
        with path.open("rb") as file:
            content = file.read(MAX_FILE_BYTES + 1)
        if len(content) > MAX_FILE_BYTES:
            raise CudaArchError(f"{path} is over the limit of 1 MiB for a TOML file", "is it the right file?")
        text = content.decode("utf-8-sig")
        return tomllib.loads(text, parse_float=str)
    except OSError as error:
        raise CudaArchError(f"cannot read {path}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise CudaArchError(f"{path} is not UTF-8 text", "save it as UTF-8, as TOML requires") from None
    except tomllib.TOMLDecodeError as error:
        # Escaped, since the cause is often a character that cannot be seen.
        lines = (text.split("\n")[int(number) - 1] for number in re.findall(r"at line ([0-9]+)", str(error)))
        shown = (f"that line is: {line[:100]!a}" for line in lines)
        raise CudaArchError(f"{path} is not valid TOML: {error}", *shown) from None


class Table:
    """A table whose unknown keys and wrong types are errors that name the place."""

    def __init__(self, data: object, where: str, keys: Collection[str] | None = None) -> None:
        if not isinstance(data, Mapping):
            raise CudaArchError(f"{where} must be a table, not {data!r}")
        self.data: Mapping[str, Any] = data
        self.where = where
        for key in data:
            if keys is not None and key not in keys:
                raise CudaArchError(f'unknown key "{key}" in {where}', suggest(key, keys))

    def __contains__(self, key: str) -> bool:
        return key in self.data

    def error(self, key: str, problem: str, *details: str) -> CudaArchError:
        return CudaArchError(f'"{key}" in {self.where} {problem}', *details)

    def wrong_type(self, key: str, expected: str) -> CudaArchError:
        found = f"not {self.data[key]!r}" if key in self else "and is missing"
        return self.error(key, f"must be {expected}, {found}")

    def text(self, key: str, default: str | None = None) -> str:
        value = self.data.get(key, default)
        if not is_scalar(value):
            raise self.wrong_type(key, "a string")
        return str(value)

    def texts(self, key: str) -> tuple[str, ...]:
        """A list of strings. One string is a list of one."""
        value = self.data.get(key, [])
        values = value if isinstance(value, list) else [value]
        if not all(map(is_scalar, values)):
            raise self.wrong_type(key, "a list of strings")
        return tuple(map(str, values))

    def flag(self, key: str) -> bool:
        value = self.data.get(key, False)
        if not isinstance(value, bool):
            raise self.wrong_type(key, "true or false, without quotes")
        return value

    def count(self, key: str) -> int | None:
        value = self.data.get(key)
        if value is not None and (type(value) is not int or value <= 0):
            raise self.wrong_type(key, "a whole number above zero, without quotes")
        return value

    def version(self, key: str) -> Version:
        try:
            return Version.parse(self.text(key))
        except ValueError:
            raise self.wrong_type(key, 'a version such as "12.9"') from None

    def optional_version(self, key: str) -> Version | None:
        return self.version(key) if key in self else None

    def table(self, key: str, keys: Collection[str] | None = None) -> Table:
        return Table(self.data.get(key, {}), f'"{key}" in {self.where}', keys)


def is_scalar(value: object) -> bool:
    return type(value) in (str, int, float)
