"""Write a report: one page that needs no other file, and its figures beside it."""

from base64 import b64encode
from collections import defaultdict
from collections.abc import Sequence
from itertools import product
from pathlib import Path

from jinja2 import Environment, PackageLoader, StrictUndefined

from zo_fed import __version__
from zo_fed.errors import InputError
from zo_fed.report import tables
from zo_fed.report.figures import ACROSS, Plot, plots_of, render
from zo_fed.report.records import Group
from zo_fed.report.waits import counting

PAGE = "index.html"
# By which a page of ours is known, and so may be replaced.
_MARK = b'<meta name="generator" content="zo-fed'


def write_report(groups: Sequence[Group], folder: Path) -> Path:
    try:
        if (page := folder / PAGE).is_file() and _MARK not in page.read_bytes():
            raise InputError(f"{page} is not a report of zo-fed's; choose another --out")
        folder.mkdir(parents=True, exist_ok=True)
        if page.is_file():  # its figures are of other runs, and these may not replace them all
            for split, across in product(("training", "validation"), ACROSS):
                for old in folder.glob(f"{Plot(split, '*', across).name}.p[nd][gf]"):
                    old.unlink()
        pictures: dict[str, dict[str, str]] = defaultdict(dict)
        with counting("Drawing", plots_of(groups), "figure") as plots:
            for plot in plots:
                files = render(plot, groups)
                for suffix, content in files.items():
                    (folder / f"{plot.name}.{suffix}").write_bytes(content)
                pictures[plot.title][ACROSS[plot.across]] = b64encode(files["png"]).decode()
        results = tables.results(groups)
        (folder / "results.csv").write_text(tables.as_csv(results), "utf-8-sig", "replace", "")
        (folder / "results.tex").write_text(tables.as_latex(results), "utf-8", "replace")
        page.write_text(_html(groups, pictures), "utf-8", "replace")
    except OSError as error:
        raise InputError(f"cannot write {error.filename or folder}: {error.strerror}") from None
    return page


def _html(groups: Sequence[Group], pictures: dict[str, dict[str, str]]) -> str:
    pages = Environment(
        loader=PackageLoader(__package__, "."), autoescape=True, undefined=StrictUndefined
    )
    return pages.get_template("page.html").render(
        version=__version__, groups=groups, tables=tables, pictures=pictures
    )
