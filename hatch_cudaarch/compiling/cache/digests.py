"""Hash texts and files."""

from __future__ import annotations

import hashlib
import os
from pathlib import Path


def digest(*pieces: str | bytes) -> str:
    """Each piece is hashed with its length, so that ("ab", "c") and ("a", "bc") differ."""
    encoded = (os.fsencode(piece) for piece in pieces)
    return hashlib.sha256(b"".join(b"%d:%s" % (len(piece), piece) for piece in encoded)).hexdigest()


def file_digest(path: Path) -> str:
    hashed = hashlib.sha256()
    with path.open("rb") as file:
        while chunk := file.read(1 << 20):
            hashed.update(chunk)
    return hashed.hexdigest()
