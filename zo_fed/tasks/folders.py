"""Find the files of each split, and each client's folder. A master may do so too."""

import re
from pathlib import Path

from zo_fed.errors import InputError

STEMS = {
    "train": ("train",),
    "validation": ("validation", "val", "dev", "dev_matched", "valid"),
    "test": ("test",),
}
SUFFIXES = ("csv", "tsv", "txt", "json", "jsonl", "parquet", "xlsx")
# Such as train.csv.gz, or the Hub's train-00000-of-00003.parquet.
_DATA_FILE = re.compile(
    rf"(?P<stem>[^.~].*?)(-\d+-of-(?P<shards>\d+)(-\w+)?)?\.({'|'.join(SUFFIXES)})(\.gz)?"
)


def list_folder(folder: Path) -> list[Path]:
    try:
        return [] if folder.is_file() else sorted(folder.iterdir())
    except (FileNotFoundError, NotADirectoryError):
        raise InputError(f"--data-dir: {folder} is not a folder") from None
    except OSError as error:
        raise InputError(f"--data-dir: cannot read {folder}: {error.strerror}") from None


def client_folders(folder: Path | None) -> list[Path]:
    paths = list_folder(folder) if folder else []
    return [path for path in paths if re.fullmatch(r"client-[0-9]+", path.name)]


def own_folder(
    num_clients: int, folder: Path | None, client_id: int, *, serves_all: bool
) -> Path | None:
    """Where a client's own data is. No other client may end up with the same rows."""
    names = [path.name for path in client_folders(folder)]
    if folder and names:
        if f"client-{client_id}" not in names:
            raise InputError(
                f"--data-dir: {folder} has {names[0]} but no client-{client_id}; with "
                "--data-mode=own, add a folder of that name with this client's data"
            )
        return folder / f"client-{client_id}"
    if serves_all and num_clients > 1:
        raise InputError(
            f"--data-mode=own would give all {num_clients} clients the same rows; put each "
            f"one's data into client-0 to client-{num_clients - 1} within "
            f"{folder or '--data-dir'}, or pass --data-mode=common"
        )
    return folder


def split_files(folder: Path) -> dict[str, list[Path]]:
    """A file in place of the folder, or a folder's only file of any other name, is for training."""
    by_stem: dict[str, list[Path]] = {"train": [folder]} if folder.is_file() else {}
    for path in list_folder(folder):
        if name := _DATA_FILE.fullmatch(path.name.lower()):
            by_stem.setdefault(name["stem"], []).append(path)
    found = {split: by_stem[s] for split in STEMS for s in STEMS[split][::-1] if s in by_stem}
    lone = not found and len(by_stem) == 1 and not client_folders(folder)
    return {"train": by_stem.popitem()[1]} if lone else found


def files_of(folder: Path, split: str) -> list[Path]:
    if not (files := split_files(folder).get(split)):
        wanted = " or ".join(f"{stem}.*" for stem in STEMS[split][:3])
        other = ". To do without one, give the run --hold-out or --eval-iterations=0"
        advice = other if split == "validation" else ""
        raise InputError(f"--data-dir: {folder} has no {wanted} ({', '.join(SUFFIXES)}){advice}")
    name = _DATA_FILE.fullmatch(files[0].name.lower())
    shards = int(name["shards"] or 1) if name and not folder.is_file() else 1
    if len(files) > shards:
        raise InputError(f"{folder} has both {files[0].name} and {files[-1].name}; keep one")
    if len(files) < shards:
        raise InputError(f"{folder} has only {len(files)} of the {shards} files of {files[0].name}")
    return files
