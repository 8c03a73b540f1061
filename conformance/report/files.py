"""The report files of one run."""

from dataclasses import dataclass
from pathlib import Path

from conformance import outputs
from conformance.history.assess import Assessment
from conformance.history.store import History
from conformance.history.timeline import timeline
from conformance.outputs import kinds
from conformance.report import exports, page


@dataclass(frozen=True)
class Reports:
    page: Path | None
    markdown: Path | None = None
    junit: Path | None = None

    @property
    def files(self) -> list[tuple[Path, kinds.Kind]]:
        named = ((self.page, kinds.PAGE), (self.markdown, kinds.SUMMARY), (self.junit, kinds.JUNIT))
        return [(path, kind) for path, kind in named if path]

    def write(self, assessment: Assessment, history: History) -> None:
        if self.page:
            page.write(self.page, assessment, timeline(history, assessment.run))
        if self.markdown:
            outputs.write(self.markdown, kinds.SUMMARY, exports.markdown(assessment))
        if self.junit:
            outputs.write(self.junit, kinds.JUNIT, exports.junit(assessment))
