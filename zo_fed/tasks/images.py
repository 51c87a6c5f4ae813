"""The built-in sets of small images, and a convolutional network to train on them."""

import gzip
import io
import logging
import math
import struct
import zlib
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image
from torch import Tensor, nn

from zo_fed.errors import InputError, first_line
from zo_fed.tasks.columns import Table
from zo_fed.tasks.folders import list_folder
from zo_fed.tasks.image_folders import Pictures
from zo_fed.tasks.sources import Hub, rows_of, splits_of
from zo_fed.tasks.task import ImageTask, ModuleTask
from zo_fed.tasks.templates import spelling
from zo_fed.zo.addresses import shuffle, uniform

log = logging.getLogger(__name__)

Shape = tuple[int, int, int]  # channels, height, width
Bytes = NDArray[np.uint8]
_CLASSES = 10
_TABLE = Table([{"image": ["image", "img"], "label": ["label"]}])


@dataclass(frozen=True)
class Images:
    pixels: Bytes  # [images, channels, height, width]
    targets: Bytes
    mean: float
    deviation: float

    def __len__(self) -> int:
        return len(self.targets)

    def __getitem__(self, index: int) -> tuple[Tensor, int]:
        image = (self.pixels[index].astype(np.float32) / 255 - self.mean) / self.deviation
        return torch.from_numpy(image), int(self.targets[index])


class Network(nn.Module):
    """Two convolutions and a linear layer. Its first values follow from PyTorch's seed alone."""

    def __init__(self, shape: Shape) -> None:
        super().__init__()
        channels, height, width = shape
        self.first = nn.Conv2d(channels, 16, 5, padding=2)
        self.second = nn.Conv2d(16, 32, 5, padding=2)
        self.last = nn.Linear(32 * (height // 4) * (width // 4), _CLASSES)
        for name, layer in self.named_children():
            for part, tensor in layer.named_parameters():
                values = uniform(tensor.numel(), torch.initial_seed(), "network", name, part)
                bound = np.float32(math.prod(layer.get_parameter("weight").shape[1:]) ** -0.5)
                tensor.data = torch.from_numpy(values * bound).view_as(tensor)

    def forward(self, x: Tensor) -> Tensor:
        # Pooling is far faster with the channels last, and leaves ReLU a quarter of its work.
        x = x.to(memory_format=torch.channels_last)
        for convolution in (self.first, self.second):
            x = nn.functional.max_pool2d(convolution(x), 2).relu_()
        logits: Tensor = self.last(x.permute(0, 2, 3, 1).flatten(1))
        return logits


@dataclass(frozen=True)
class SmallImages:
    """A set of ten classes, whose pixels fit into memory."""

    hub: Hub
    shape: Shape
    mean: float
    deviation: float

    def from_scratch(self) -> ModuleTask:
        def data(split: str, folder: Path | None) -> Images:
            return Images(*self._read(split, folder), self.mean, self.deviation)

        loss = partial(nn.functional.cross_entropy, reduction="none")
        return ModuleTask(partial(Network, self.shape), loss, data, self._splits)

    def for_pretrained(self) -> ImageTask:
        def data(split: str, folder: Path | None) -> Pictures:
            pixels, labels = self._read(split, folder)
            return Pictures(pixels, labels, _from_pixels)

        return ImageTask(list(map(str, range(_CLASSES))), data, self._splits)

    def _splits(self, folder: Path | None) -> list[str]:
        return splits_of(self.hub if _has_idx(folder) else folder or self.hub)

    def _read(self, split: str, folder: Path | None) -> tuple[Bytes, Bytes]:
        if folder and _has_idx(folder):
            return _idx(folder, split, self.shape)
        return _encoded(folder or self.hub, split, self.shape)


def _has_idx(folder: Path | None) -> bool:
    return any(
        path.match("*images?idx3?ubyte*") for path in (list_folder(folder) if folder else ())
    )


def _from_pixels(pixels: Bytes) -> Image.Image:
    return Image.fromarray(pixels.transpose(1, 2, 0).squeeze()).convert("RGB")


def _encoded(source: Hub | Path, split: str, shape: Shape) -> tuple[Bytes, Bytes]:
    """As the Hub has them: PNG or JPEG files in a table."""
    channels, height, width = shape
    numbers = {spelling(str(number)): number for number in range(_CLASSES)}
    pixels, labels = bytearray(), bytearray()
    for where, row in rows_of(source, split, _TABLE):
        try:
            image = Image.open(io.BytesIO(row["image"]["bytes"]), formats=["PNG", "JPEG"])
            if image.size != (width, height):
                raise ValueError(f"it is {image.width} by {image.height}, not {width} by {height}")
            pixels += image.convert("L" if channels == 1 else "RGB").tobytes()
        except (OSError, ValueError, TypeError, LookupError, Image.DecompressionBombError) as error:
            raise InputError(f"{where}: cannot use its image: {first_line(error)}") from None
        if (label := numbers.get(spelling(str(row["label"])))) is None:
            raise InputError(f'{where}: label "{row["label"]}" is not one of 0 to {_CLASSES - 1}')
        labels.append(label)
    by_pixel = np.frombuffer(pixels, np.uint8).reshape(-1, height, width, channels)
    return by_pixel.transpose(0, 3, 1, 2), np.frombuffer(labels, np.uint8)


def _idx(folder: Path, split: str, shape: Shape) -> tuple[Bytes, Bytes]:
    """MNIST's own files. If only one of its two sets is there, a fixed fifth of it is held out."""
    sets = [stem for stem in ("train", "t10k") if any(folder.glob(f"{stem}-images*"))] or ["train"]
    stem = sets[0] if split == "train" else sets[-1]
    pixels = _idx_file(folder, f"{stem}-images", shape[1:]).reshape(-1, 1, *shape[1:])
    labels = _idx_file(folder, f"{stem}-labels", ())
    if len(pixels) != len(labels) or labels.max(initial=0) >= _CLASSES:
        raise InputError(f"{folder}: {stem}-labels is not one label below 10 for each image")
    if len(sets) > 1:
        return pixels, labels
    log.warning("%s has only %s files, so a fifth of them is held out for scoring.", folder, stem)
    held, rest = np.split(shuffle(len(labels), "held out"), [len(labels) // 5])
    chosen = rest if split == "train" else held
    return pixels[chosen], labels[chosen]


def _idx_file(folder: Path, stem: str, shape: tuple[int, ...]) -> Bytes:
    if not (found := sorted(path for path in folder.glob(f"{stem}?idx*") if path.is_file())):
        raise InputError(f"--data-dir: {folder} has no {stem}-idx{len(shape) + 1}-ubyte")
    try:
        with (gzip.open if found[0].suffix == ".gz" else open)(found[0], "rb") as file:
            layout = struct.Struct(f">{len(shape) + 2}I")
            magic, count, *sizes = layout.unpack(file.read(layout.size))
            if (magic, *sizes) != (0x801 + len(shape), *shape) or count > 2**22:
                raise ValueError("its header is not this task's")
            content = file.read(count * math.prod(shape))
        return np.frombuffer(content, np.uint8).reshape(count, *shape)
    except (OSError, EOFError, ValueError, struct.error, zlib.error) as error:
        raise InputError(f"{found[0]} is not a whole IDX file: {first_line(error)}") from None
