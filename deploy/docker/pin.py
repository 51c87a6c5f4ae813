"""make pins

Writes the images' requirements, at the versions of this environment, which the tests have run on.
"""

from importlib.metadata import distribution
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

MASTER = [
    *("cryptography", "filelock", "grpcio", "grpcio-health-checking", "numpy", "protobuf"),
    *("pydantic", "pyyaml", "rich", "tensorboard"),
]
# With the extras excel, plots and privacy.
FULL = ["zo-fed", "openpyxl", "matplotlib", "dp-accounting"]


def closure(names: list[str]) -> set[str]:
    seen, due = set(), [(name, "") for name in names]
    while due:
        name, extra = due.pop()
        if (key := (canonicalize_name(name), extra)) not in seen:
            seen.add(key)
            for needed in map(Requirement, distribution(name).requires or []):
                if needed.marker is None or needed.marker.evaluate({"extra": extra}):
                    due += [(needed.name, each) for each in ("", *needed.extras)]
    return {name for name, _ in seen}


def write(file: str, names: set[str]) -> None:
    # Without its local part, torch's version is the CUDA build's too.
    pins = [f"{name}=={distribution(name).version.partition('+')[0]}\n" for name in sorted(names)]
    Path(__file__).with_name(file).write_text("".join(["# make pins\n", *pins]))


if __name__ == "__main__":
    write("master.txt", closure(MASTER))
    write("full.txt", closure(FULL) - closure(MASTER) - {"zo-fed"})
