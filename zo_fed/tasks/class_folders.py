"""Find the folders of splits and classes. A master may do so too, so no image is opened here."""

from pathlib import Path

from zo_fed.errors import InputError
from zo_fed.tasks.folders import STEMS, client_folders, list_folder
from zo_fed.tasks.templates import join_labels, spelling


def labels_in(folder: Path) -> str | None:
    """As --labels has them: the classes of its training split, or of all its clients'."""
    sites = [folder, *client_folders(folder)]
    trains = filter(None, (split_folders(site).get("train") for site in sites))
    names = {spelling(path.name): path.name for train in trains for path in subfolders(train)}
    try:
        return join_labels([names[key] for key in sorted(names)]) if names else None
    except ValueError as error:
        raise InputError(f"--data-dir: the classes' folders in {folder}: {error}") from None


def is_hidden(path: Path) -> bool:
    return any(part.startswith((".", "__MACOSX")) for part in path.parts)


def subfolders(folder: Path) -> list[Path]:
    return [p for p in list_folder(folder) if p.is_dir() and not is_hidden(Path(p.name))]


def split_folders(folder: Path | None) -> dict[str, Path]:
    if folder is None:
        raise InputError("--dataset=images needs --data-dir, for each client and the evaluator")
    found = {path.name.lower(): path for path in subfolders(folder)}
    return {split: found[stem] for split in STEMS for stem in STEMS[split][::-1] if stem in found}
