"""The report, in headless Chromium."""

import dataclasses
import os
import re
import shutil
from xml.etree import ElementTree

import pytest
from runs import result, run, save, timed
from small_models import save as save_model

from conformance.checks.result import EngineLayer, Layer
from conformance.cli import main

api = pytest.importorskip("playwright.sync_api", reason="not-run: playwright is not installed")
expect, sync_playwright = api.expect, api.sync_playwright

MARKUP = "</script><img src=x onerror=alert(1)>{{7*7}}`|&\"'\x1b[2J"
ERROR_MAP = {"shape": [2, 3], "axes": [[0.1, 5], [0.1, 0.1, 5]], "plane_axes": [0, 1], "plane": ["000", "001"]}


@pytest.fixture(scope="module")
def published(tmp_path_factory):
    folder = tmp_path_factory.mktemp("report")
    for day in range(1, 11):
        broken = result(MARKUP, outcome="failed", symptom=MARKUP, reason=MARKUP, replay=MARKUP, error_map=ERROR_MAP)
        results = [
            timed(100 if day < 6 else 120),
            result(budget_used=0.2),
            result("op-fp32-b", outcome="not-run", reason="no GPU"),
        ]
        made = run(day, *results, *[broken] * (day == 10), tensorrt="1.4" if day < 6 else MARKUP)
        save(folder / ("new" if day == 10 else "history"), made)
    assert main(["publish", str(folder / "new"), "--history", str(folder / "history"), "-o", str(folder)]) == 1
    return folder


@pytest.fixture(scope="module")
def browser():
    path = os.environ.get("CHROMIUM") or shutil.which("chromium") or shutil.which("google-chrome")
    if not path:
        pytest.skip("not-run: there is no Chromium on PATH, and CHROMIUM is not set")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path)


@pytest.fixture
def page(browser, published):
    tab, trouble = browser.new_page(), []
    tab.on("pageerror", lambda error: trouble.append(error))
    tab.on("dialog", lambda dialog: trouble.append(dialog))
    tab.on("request", lambda request: request.url.startswith("file:") or trouble.append(request.url))
    tab.goto((published / "report.html").as_uri())
    tab.wait_for_selector("body[data-ready]")
    yield tab
    tab.close()
    assert trouble == []


def test_it_leads_with_the_verdict_and_what_changed(page):
    expect(page.locator("h1")).to_contain_text("Failed 2 regressions")
    expect(page.locator("header .not-run")).to_have_text("1 not-run")
    expect(page.locator("section").first).to_contain_text("latency (1) since day6, with tensorrt 1.4 →")
    expect(page.locator("#trends canvas")).to_have_count(2)


def test_the_grid_filters_and_search_narrow_the_table(page):
    rows = page.locator("#results tbody tr")
    expect(rows).to_have_count(4)
    page.click("#grid .not-run")
    expect(rows).to_have_count(1)
    expect(rows).to_contain_text("op-fp32-b")
    page.select_option("[name=dtype]", "")
    page.select_option("[name=outcome]", "")
    page.fill("[name=search]", "FP16 -a")
    expect(rows).to_have_count(2)


def test_a_case_has_a_link_and_its_plots_show_the_step(page):
    page.goto(page.url + "#case=op-fp16-a")
    page.reload()
    plot = page.locator("dialog .plot", has_text="latency")
    expect(plot).to_contain_text("day10: 120")
    area = plot.locator(".u-over")
    area.hover(position={"x": area.bounding_box()["width"] * 5 / 9, "y": 20})
    expect(plot).to_contain_text("day6: 120; passed; a step; tensorrt 1.4 →")
    page.keyboard.press("Escape")
    expect(page).not_to_have_url(page.url.split("#")[0] + "#case=op-fp16-a")


def test_a_failure_has_its_picture_and_command_and_markup_stays_text(page):
    page.locator("section a", has_text="onerror").first.click()
    assert page.locator("dialog .replay").text_content() == page.locator("dialog h2").text_content() == MARKUP
    expect(page.locator("dialog .plane .off")).to_have_count(1)
    expect(page.locator("img")).to_have_count(0)


def test_it_fits_a_phone_and_follows_the_colour_scheme(page):
    page.set_viewport_size({"width": 360, "height": 740})
    page.wait_for_function("() => document.documentElement.scrollWidth <= 360")
    light = page.evaluate("getComputedStyle(document.body).backgroundColor")
    page.emulate_media(color_scheme="dark")
    assert page.evaluate("getComputedStyle(document.body).backgroundColor") != light


def test_markup_stays_text_in_markdown_and_junit(published):
    from markdown_it import MarkdownIt

    rendered = MarkdownIt("commonmark").render((published / "summary.md").read_text())
    assert "&lt;img" in rendered and "<img" not in rendered and "\x1b" not in rendered
    assert any("onerror" in case.get("name") for case in ElementTree.parse(published / "junit.xml").iter("testcase"))


@pytest.fixture(scope="module")
def morning(tmp_path_factory):
    """A report with old and new failures in several groups, and many ops that pass."""
    folder = tmp_path_factory.mktemp("morning")
    for day in range(1, 5):
        results = [dataclasses.replace(result(f"op{n}-fp32", budget_used=0.1), op=f"op{n}") for n in range(140)]
        results += [result("op-large", budget_used=0.9)] if day % 2 else []
        results += [timed(100 if day < 3 + n // 7 else 120, f"slow-{n}") for n in range(16)]
        results += [result("op-plugin", execution="hosted"), result("op-known", outcome="known", rule="a-rule")]
        told = {"reason": "wrong " * 60, "replay": "pytest --case op-old", "diagnosis": ["exp overflows fp16"]}
        told |= {"reduced": ["y = exp(x)"], "expectation": "budget", "visible_error": 0.01}
        results.append(result("op-old", outcome="failed", symptom="mismatch", **told))
        made = run(day, *results, commit=f"c{day}")
        save(folder / ("new" if day == 4 else "history"), made)
    main(["publish", str(folder / "new"), "--history", str(folder / "history"), "-o", str(folder), "--only-new"])
    return (folder / "report.html").as_uri()


@pytest.fixture
def opened(page, morning):
    page.goto(morning)
    page.wait_for_selector("body[data-ready]")
    return page


def test_the_first_screen_has_what_is_new_and_no_green(opened):
    expect(opened.get_by_text("New in this run")).to_be_in_viewport()
    expect(opened.locator("#grid th", has_text="op17")).to_be_hidden()
    expect(opened.locator("summary", has_text="still failing (1)")).to_contain_text("since day1")


def test_a_link_to_a_group_lists_only_that_group_and_survives_reload_back_and_forward(opened):
    rows, link = opened.locator("#results tbody tr"), opened.get_by_role("link", name="all 7", exact=True).first
    link.click()
    for _ in range(2):
        expect(rows).to_have_count(7)
        expect(rows.first).to_be_in_viewport()
        opened.reload()
    rows.first.locator("a").click()
    opened.keyboard.press("Escape")
    expect(opened).not_to_have_url(re.compile("case="))
    opened.go_back()
    expect(opened.locator("dialog")).to_be_visible()
    opened.go_back()
    opened.go_back()
    expect(link).to_be_visible()
    opened.go_forward()
    expect(rows).to_have_count(7)


def test_search_is_a_few_keys_away_and_finds_rules_and_executions(opened):
    opened.keyboard.press("Tab")
    expect(opened.locator("[name=search]")).to_be_focused()
    for word, case in (("a-rule", "op-known"), ("hosted", "op-plugin")):
        opened.fill("[name=search]", word)
        expect(opened.locator("#results tbody tr a")).to_have_text([case])
    opened.go_back()
    expect(opened.get_by_text("New in this run")).to_be_visible()


def test_a_failure_shows_its_diagnosis_and_has_buttons_that_copy(opened):
    opened.evaluate("delete Navigator.prototype.clipboard")  # as over plain http
    opened.evaluate(
        "addEventListener('copy', (event) => { window.copied = event.clipboardData.getData('text/plain'); })"
    )
    opened.fill("[name=search]", "op-old")
    opened.locator("#results tbody a").press("Enter")
    for text in ("exp overflows fp16", "y = exp(x)", "within a budget", "An error of 1%"):
        expect(opened.locator("dialog")).to_contain_text(text)
    opened.get_by_role("button", name="Copy replay command").click()
    assert opened.evaluate("copied") == "pytest --case op-old"
    opened.get_by_role("button", name="Copy upstream report").click()
    assert "## Versions" in opened.evaluate("copied") and "wrong wrong" in opened.evaluate("copied")


def test_a_phone_shows_the_whole_outcome_and_marks_a_cut_reason(opened):
    opened.set_viewport_size({"width": 390, "height": 800})
    opened.fill("[name=search]", "op-old")
    expect(opened.locator("#results tbody .tag").last).to_be_in_viewport(ratio=1)
    expect(opened.locator("#results tbody td").last).to_contain_text("…")


def test_runs_that_select_other_cases_show_no_drift_in_accuracy(opened):
    plot = opened.locator("#trends .plot", has_text="accuracy")
    area = plot.locator(".u-over")
    area.hover(position={"x": 1, "y": 20})
    expect(plot).to_contain_text("day1: 0.1")
    assert "0.106" not in plot.text_content()


@pytest.fixture
def report_of(page, tmp_path):
    """Publish the runs in turn, and open the page of the last."""

    def publish(*runs):
        for made in runs:
            save(tmp_path / made.id, made)
            main(
                [
                    "publish",
                    str(tmp_path / made.id),
                    "--history",
                    str(tmp_path / "history"),
                    "-o",
                    str(tmp_path),
                    "--first-run",
                ]
            )
        page.goto((tmp_path / "report.html").as_uri())
        page.wait_for_selector("body[data-ready]")
        return page

    return publish


def test_a_models_page_opens_with_whether_to_ship_the_culprit_and_the_next_command(page, project):
    model = save_model(project.path / "big/model", lambda x: ((x * 300) * (x * 300)).sqrt())
    options = "--dtype=fp16", "--dtype=fp32", "--checks=convert", "--layers", "--report=report.html"
    assert project.conformance("check", model, *options).status == 1
    page.goto((project.path / "report.html").as_uri())
    failed, partial = page.locator(".answer").all()
    expect(failed).to_be_in_viewport(ratio=1)
    for text in ("Do not ship it", "on builtin 0.", "multiply number 1 overflows fp16", "is infinite at"):
        expect(failed).to_contain_text(text)
    assert re.fullmatch("conformance check .* --keep-fp32 auto", failed.locator("pre").text_content())
    expect(partial).to_contain_text("not all is proved")
    expect(page.locator(".layers tbody").last).to_contain_text("sqrt:1")


def test_thousands_of_layers_sort_and_search(report_of):
    layers = [Layer(f"conv2d:{n}", f"Block_{n}", "fp16", n / 1e6, 0.01 * (n == 1234)) for n in range(5000)]
    page = report_of(run(1, result(check="layers", model="m", layers=layers, reason="on a CPU")))
    first = page.locator(".layers tbody tr").first
    expect(first).to_contain_text("conv2d:1234")
    page.get_by_role("button", name="error so far").click()
    expect(first).to_contain_text("conv2d:4999")
    page.get_by_label("Search ops and layers").fill("block_777")
    expect(page.locator(".layers tbody tr")).to_have_count(1)


def test_an_engines_layers_lead_with_the_slowest_and_list_the_ops_that_are_in_none(report_of):
    layers = [Layer(op, "", "fp16", 0.001, 0.001) for op in ("conv2d:1", "relu:1", "reshape:1", "softmax:1")]
    engine = [
        EngineLayer("k0", ["softmax:1"], "fp32", 1),
        EngineLayer("<k1>", ["conv2d:1", "relu:1"], "fp16", 3, 0.02, 0.01),
    ]
    page = report_of(
        run(
            1,
            result(
                check="layers", model="m", layers=layers, engine_layers=engine, folded_ops=["reshape:1"], reason="timed"
            ),
        )
    )
    section = page.locator(".layers").first
    expect(section.locator("tbody tr").first.locator("td")).to_have_text(
        ["2", "conv2d:1 + relu:1", "fp16", "3.0", "75%", "2%", "1%", "<k1>"]
    )
    expect(section.locator("details")).to_have_text("Folded away, and so in no layer: 1 of the opsreshape:1")


def test_the_header_and_the_table_count_alike_and_only_ops_that_pass_are_folded(report_of):
    def of(op, made):
        return dataclasses.replace(made, op=op)

    def night(day):
        flaky = result("odd-fp16", outcome="failed", symptom="abort", attempts=2, failed_attempts=1)
        others = [of("good", result("good-fp16")), of("absent", result("absent-fp16", outcome="not-run"))]
        return run(day, of("odd", flaky), of("slow", timed(100 if day == 1 else 130, "slow-fp16")), *others)

    page = report_of(night(1), night(2))
    expect(page.locator("h1")).to_contain_text("1 flaky")
    expect(page.locator("[data-label=flaky]").first).to_have_text("1")
    expect(page.locator("[data-label=failed]")).to_have_text(["0", "0"])
    expect(page.locator("#grid tr > th:first-child:visible")).to_have_text(["op", "slow", "absent", "odd"])
    page.set_viewport_size({"width": 390, "height": 800})
    not_run = page.locator("[data-label=not-run]").first
    not_run.scroll_into_view_if_needed()
    assert (
        0 < not_run.bounding_box()["x"] < 330 and page.evaluate("document.querySelector('.numbers').scrollWidth") <= 390
    )


def test_a_creep_is_one_move_a_flaky_check_keeps_its_first_night_and_a_cut_history_says_so(report_of):
    def night(number):
        made = run(1, timed(100 + min(max(number - 20, 0), 9)), name=f"night{number}")
        made.started = f"2026-{1 + number // 28:02}-{1 + number % 28:02}T02:00:00.000+00:00"
        fails = {"outcome": "failed", "symptom": "abort", "attempts": 2, "failed_attempts": 1}
        odd = result("odd-fp16", **(fails if number % 10 == 2 else {}))
        made.results[odd.key] = odd
        return made

    page = report_of(*map(night, range(38)))
    expect(page.locator("[id^=step] li")).to_have_text([re.compile(r"×1.09 in small steps")])
    expect(page.locator("summary", has_text="flaky check")).to_contain_text("first seen to fail in night2")
    assert "night22" not in page.locator("summary", has_text="flaky check").text_content()
    expect(page.locator("#trends")).to_contain_text("older runs, which this page leaves out")


def test_search_finds_each_word_of_a_row_and_the_keyboard_reaches_the_marks_of_a_plot(page):
    for word in ("regression", "µs", "not-run"):
        page.fill("[name=search]", word)
        expect(page.locator("#results tbody tr").first).to_contain_text(word)
    page.goto(page.url.split("#")[0] + "#case=op-fp16-a")
    plot = page.locator("dialog .plot", has_text="latency")
    plot.get_by_role("button", name="1: step in day6").focus()
    expect(plot).to_contain_text("day6: 120; passed; a step")
