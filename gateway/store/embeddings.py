"""What encoders made of images and genes, so that new evidence costs only what it changed.

It is a cache: any file may be deleted at any time, and is made again.
"""

import tempfile
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from zipfile import BadZipFile

import numpy as np

from inference.runtimes import Tensors


@dataclass(frozen=True)
class Embeddings:
    root: Path

    def __call__(self, key: str, make: Callable[[], Tensors]) -> Tensors:
        path = self.root / key[:2] / f"{key}.npz"
        # A power cut may leave a file short. The archive's checksums then refuse it.
        with suppress(OSError, EOFError, ValueError, BadZipFile), np.load(path) as stored:
            return dict(stored)
        made = make()
        with suppress(OSError):
            self.root.mkdir(mode=0o700, exist_ok=True)
            path.parent.mkdir(exist_ok=True)
            with tempfile.TemporaryDirectory(dir=path.parent) as scratch:
                np.savez(Path(scratch, path.name), allow_pickle=False, **made)
                Path(scratch, path.name).replace(path)
        return made
