"""The report, in headless Chromium."""

import os
import shutil
from xml.etree import ElementTree

import pytest
from runs import result, run, save, timed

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
