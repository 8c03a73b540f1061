from unittest import mock

CASES = "--case=conv2d-*-same_with_dilation", "-m", "convert or build"


def test_a_stopped_run_goes_on_where_it_was_and_keeps_its_failures(project):
    whole = project.pytest(*CASES, "--resume")  # with no file yet, it just starts
    path, before = whole.results, whole.run
    lines = path.read_text().splitlines(keepends=True)
    stopped = lines[0] + lines[1].replace('"passed"', '"failed"') + lines[2] + lines[3][:40]
    path.write_text(stopped)

    for other, cause in (("--seed=1", "its seed is 0"), ("-kfp16", "its selection")):
        assert cause in project.pytest(*CASES, "--resume", other).output
    with mock.patch("conformance.stages.provenance.own_commit", lambda: "another"):
        assert "its commit has changed" in project.pytest(*CASES, "--resume").output and path.read_text() == stopped

    for ran in ("6 passed", "deselected"):
        resumed = project.pytest(*CASES, "--resume")
        after = resumed.run
        assert resumed.status == 1 and ran in resumed.output.splitlines()[-1]
        assert (after.id, after.gaps, after.results.keys()) == (before.id, [], before.results.keys())
        assert after.counts() == {"passed": 7, "failed": 1} and len(path.read_text().splitlines()) == len(lines)
