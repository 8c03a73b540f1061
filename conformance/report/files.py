"""The report files of one run."""

from dataclasses import dataclass
from pathlib import Path

from conformance.report import exports, page
from conformance.results.history.assess import Assessment
from conformance.results.history.timeline import Timeline
from conformance.system import outputs
from conformance.system.outputs import kinds


@dataclass(frozen=True)
class Reports:
    page: Path | None
    markdown: Path | None = None
    junit: Path | None = None

    @property
    def files(self) -> list[tuple[Path, kinds.Kind]]:
        named = ((self.page, kinds.PAGE), (self.markdown, kinds.SUMMARY), (self.junit, kinds.JUNIT))
        return [(path, kind) for path, kind in named if path]

    def write(self, assessment: Assessment, past: Timeline) -> None:
        if self.page:
            page.write(self.page, assessment, past)
        if self.markdown:
            outputs.write(self.markdown, kinds.SUMMARY, exports.markdown(assessment))
        if self.junit:
            outputs.write(self.junit, kinds.JUNIT, exports.junit(assessment))
