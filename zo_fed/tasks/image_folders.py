"""Images in a folder for each split and class, such as train/cat/1.jpg."""

import hashlib
import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageOps

from zo_fed.errors import InputError, first_line
from zo_fed.tasks.class_folders import is_hidden, split_folders, subfolders
from zo_fed.tasks.folders import list_folder
from zo_fed.tasks.task import ImageTask
from zo_fed.tasks.templates import spelling

log = logging.getLogger(__name__)

_FORMATS = ["PNG", "JPEG", "BMP", "GIF", "TIFF", "WEBP", "PPM"]
_SUFFIXES = (".png", ".jpg", ".jpeg", ".bmp", ".gif", ".tif", ".tiff", ".webp", ".ppm", ".pgm")


@dataclass(frozen=True)
class Pictures:
    """An image is decoded when a pass needs it, so that batches take little memory."""

    sources: Any
    targets: Any
    open: Callable[[Any], Image.Image]
    # Of the files' contents, which `sources` only name.
    digests: Any = None

    def __len__(self) -> int:
        return len(self.targets)

    def __getitem__(self, index: int) -> tuple[Callable[[], Image.Image], int]:
        return partial(self.open, self.sources[index]), int(self.targets[index])


def folder_task(labels: Sequence[str]) -> ImageTask:
    return ImageTask(labels, partial(_read, labels), lambda folder: list(split_folders(folder)))


def _read(labels: Sequence[str], split: str, folder: Path | None) -> Pictures:
    if not (root := split_folders(folder).get(split)):
        raise InputError(f"--data-dir: {folder} has no folder {split}/")
    numbers = {spelling(label): number for number, label in enumerate(labels)}
    files, targets, digests, others = [], [], [], []
    for own in subfolders(root):
        if spelling(own.name) not in numbers:
            raise InputError(f'{own}: class "{own.name}" is not one of {", ".join(labels)}')
        for path in sorted(own.rglob("*")):
            if path.is_dir() or is_hidden(path.relative_to(own)):
                continue
            if path.suffix.lower() not in _SUFFIXES:
                others.append(path)
                continue
            with _reading(path):  # now, and not hours into the run
                digests.append(np.frombuffer(hashlib.sha256(path.read_bytes()).digest(), np.uint8))
            files.append(path)
            targets.append(numbers[spelling(own.name)])
    if loose := [
        p
        for p in list_folder(root)
        if p.suffix.lower() in _SUFFIXES and not is_hidden(Path(p.name))
    ]:
        raise InputError(f"{loose[0]} has no class; put each image into its class's folder")
    if others:
        log.warning(
            "Skipped files that are not images: %d. The first is %s", len(others), others[0]
        )
    return Pictures(files, np.array(targets), _open, np.array(digests))


@contextmanager
def _reading(path: Path) -> Iterator[Image.Image]:
    try:
        with Image.open(path, formats=_FORMATS) as image:
            yield image
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        raise InputError(f"cannot read the image {path}: {first_line(error)}") from None


def _open(path: Path) -> Image.Image:
    """Upright, as a camera recorded it."""
    with _reading(path) as image:
        upright = ImageOps.exif_transpose(image)
        if upright.mode.startswith("I;16"):  # which Pillow would clip at 255
            upright = Image.fromarray((np.asarray(upright) >> 8).astype(np.uint8))
        return upright.convert("RGB")
