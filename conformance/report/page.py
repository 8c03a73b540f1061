"""The HTML report: one file that needs no network."""

from pathlib import Path

import jinja2

from conformance import paths
from conformance.errors import BadInput
from conformance.report import summary
from conformance.results.files import Run


def write(path: Path, run: Run) -> None:
    templates = jinja2.Environment(loader=jinja2.FileSystemLoader(paths.TEMPLATES), autoescape=True)
    text = templates.get_template("report.html").render(run=run, summary=summary)
    try:
        with paths.replacing(path) as file:
            file.write(text.encode(errors="replace"))
    except OSError as error:
        raise BadInput(f"cannot write the report {path}: {error.strerror}") from error
