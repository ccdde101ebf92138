"""Filters, comparisons, charts and exports, in Chromium."""

import csv
import io
import re
import shutil

import pytest
from helpers import STORED, sweep
from playwright.sync_api import expect

import minrank
from minrank.cli.main import main

LINES = ".chart [aria-roledescription='line mark']"


class Failing(minrank.SoftmaxAttention):
    def forward(self, *arguments):
        if self.training:
            raise ZeroDivisionError("no head")
        return super().forward(*arguments)


def train(out, line):
    assert main(["train", "-m", *line.split(), "logger=csv", f"out={out}"]) == 0


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root, short = tmp_path_factory.mktemp("results"), "trainer.max_steps=200"
    train(root / "unsolved", f"rank=1,2,3 seq_len=4,8 {short}")
    train(root / "lengths", f"rank=1,2,3 seq_len=2,4,8,16,32 task.tolerance=0.2 {short}")
    train(root / "two", f"rank=1,2 task.true_rank=2 task.tolerance=0.1 {short}")
    train(root / "wide", f"rank=2,16 task.true_rank=2,6 task.tolerance=0.1 {short}")
    train(root / "twelve", "rank=2 seq_len=range(2,14) trainer.max_steps=1")
    train(root / "twelve", "rank=4 seq_len=2 trainer.max_steps=1")
    sweep(root / "failed", 5, model=Failing, rank=1, launcher="basic")
    shutil.copytree(root / "wide", root / "killed")
    for run in minrank.load_sweep(root / "killed").runs:
        if run.rank == 2:
            (run.folder / "result.json").unlink()
    shutil.copytree(STORED / "2", root / "stored")
    return root


def names(page):
    return page.locator("#entries .name a")


def chart(page, title):
    found = page.locator("figure", has_text=title).first
    expect(found.locator("svg.marks")).to_be_visible()
    return found


def ticks(figure, axis="Y"):
    return figure.locator(f"[aria-label^='{axis}-axis'] .role-axis-label text[opacity='1']")


def fetched(page, link):
    response = page.request.get(link.evaluate("link => link.href"))
    assert response.ok
    return response.body()


def test_a_sweep_that_nothing_solves_is_drawn_and_exported(page):
    page.get_by_role("link", name="unsolved").click()
    figure = chart(page, "Rank needed")
    assert figure.bounding_box()["height"] < 600
    assert fetched(page, figure.get_by_role("link", name="PDF")).startswith(b"%PDF")
    assert fetched(page, figure.get_by_role("link", name="PNG")).startswith(b"\x89PNG")


def test_a_failed_run_shows_its_cause_and_traceback(page):
    page.get_by_role("link", name="failed").click()
    page.locator("#runs a").click()
    expect(page.locator(".verdict")).to_contain_text("no head")
    expect(page.locator("#traceback")).to_contain_text('raise ZeroDivisionError("no head")')
    assert page.evaluate("document.body.scrollHeight") < 6000
    for link in page.get_by_role("link", name="PDF").all():
        assert fetched(page, link).startswith(b"%PDF")


def test_unsolved_lengths_are_marked_above_whole_ranks(page):
    page.get_by_role("link", name="lengths").click()
    figure = chart(page, "Rank needed")
    expect(figure.locator("[aria-label*='unsolved: not solved: above']")).to_have_count(3)
    expect(ticks(figure, "X")).to_have_text(["2", "4", "8", "16", "32"])
    expect(ticks(figure)).to_have_text(["2", "3", "4"])


def test_a_heat_maps_counts_stay_in_their_cells(page):
    page.get_by_role("link", name="twelve").click()
    figure = chart(page, "Rank against")
    cells = figure.locator(".mark-rect.role-mark path").all()
    counts = figure.locator(".mark-text.role-mark text").all()
    assert len(cells) == len(counts) == 13
    for cell, count in (
        (a.bounding_box(), b.bounding_box()) for a, b in zip(cells, counts, strict=True)
    ):
        assert cell["x"] <= count["x"] <= cell["x"] + cell["width"] - count["width"]
    expect(figure.locator("[aria-label*='gap: not trained']")).to_have_count(11)


@pytest.mark.parametrize(
    ("typed", "expected"),
    [
        ("trained_rank>4 state=finished", ["lengths", "twelve", "unsolved", "wide"]),
        ("started>2025 trained_rank=16 state!=killed", ["wide"]),
        ("seq_len=13, 32, kind=sweep", ["lengths", "twelve"]),
        ("Softmax rank >= 4 solved=TRUE state != killed", ["wide"]),
        ("task.true_rank=6 finished", ["wide"]),
        ("seq_len=13,32", ["lengths", "twelve"]),
        ("checkpoint=./tiny-gpt2", ["stored/audit", "stored/shrink"]),
    ],
)
def test_the_lists_filter(page, typed, expected):
    page.get_by_role("button", name="name").click()
    page.get_by_label("Filter").fill(typed)
    page.keyboard.press("Enter")
    expect(names(page)).to_have_text(expected)
    page.reload()
    expect(names(page)).to_have_text(expected)
    expect(page.get_by_label("Filter")).to_have_value(typed)


@pytest.mark.parametrize(
    ("typed", "message"),
    [
        ("true_rank=9", "Did you mean task.true_rank"),
        ("rank>", "needs a value"),
        ("rank>x", "number"),
        ("started>March", "needs a date"),
        ("state>1", "holds text"),
    ],
)
def test_a_filter_that_cannot_be_read_says_why(page, typed, message):
    page.get_by_label("Filter").fill(typed)
    expect(page.locator("output")).to_contain_text(message)


def test_ranges_sort_as_numbers_from_the_keyboard(page):
    page.get_by_label("Filter").fill("task=teacher kind=sweep trained_rank<99")
    expect(names(page)).to_have_count(4)
    page.get_by_role("button", name="trained rank").focus()
    for order in (["two", "lengths", "wide", "killed"], ["lengths", "wide", "killed", "two"]):
        page.keyboard.press("Enter")
        expect(names(page)).to_have_text(order)


def test_lists_show_the_command_and_any_setting(page):
    row = page.locator("#entries tr[data-key=two]")
    expect(row).to_contain_text("minrank train -m rank=1,2 task.true_rank=2")
    page.get_by_label("Add columns").fill("optimizer.eps")
    expect(row.locator(".setting").last).to_have_text("1e-08")


def test_a_long_report_draws_every_chart_without_scrolling(page, root):
    page.goto((root / "twelve" / "report.html").as_uri())
    charts = page.locator(".chart")
    assert charts.last.evaluate("chart => chart.offsetTop") > 3000
    expect(page.locator(".chart svg.marks")).to_have_count(charts.count())


def test_back_keeps_the_same_ticks(page):
    page.get_by_role("button", name="name").click()
    page.get_by_label("Filter").fill("task=teacher")
    expect(names(page).first).to_have_text("failed")
    for name in ("two", "wide"):
        page.get_by_label(f"Compare {name}").check()
    page.get_by_role("button", name="Compare").click()
    expect(page.locator("h1")).to_have_text("Comparison")
    page.go_back()
    expect(page.locator("tr:has(:checked) .name a")).to_have_text(["two", "wide"])


def test_what_is_entered_while_the_page_loads_counts(page, address):
    held = []
    page.route("**/vega.js", lambda route: held.append(route))
    page.goto(address, wait_until="commit")
    page.get_by_label("Compare wide").check()
    page.get_by_label("Filter").fill("trained_rank=16 state=finished")
    held[0].continue_()
    expect(names(page)).to_have_text(["wide"])
    expect(page.get_by_label("Compare wide")).to_be_checked()
    expect(page.get_by_role("button", name="Compare")).to_be_enabled()


def test_a_comparison_explains_itself(page, address):
    page.goto(f"{address}compare?in=killed&in=twelve&in=two")
    expect(page.locator(".notice")).to_contain_text(["killed is killed", "The targets differ"])
    expect(page.locator(".tabulated tr", has_text="killed").first).to_contain_text("16 so far")
    expect(page.locator(LINES)).to_have_count(15)
    assert len({line.get_attribute("stroke") for line in page.locator(LINES).all()}) == 15
    label = "seq_len=8 task.true_rank=2 task.tolerance=0.1 trainer.max_steps=200 rank=1,2 (two)"
    assert "".join(label.split()) in "".join(
        page.get_by_role("switch", name=label).text_content().split()
    )


def test_chosen_runs_overlay_on_any_metric(page):
    page.get_by_role("link", name="wide").click()
    page.get_by_label("Filter runs").fill("task.true_rank=6")
    expect(page.locator("#runs tbody tr")).to_have_count(2)
    for box in page.locator("#runs input").all():
        box.check()
    page.get_by_role("button", name="Overlay").click()
    page.get_by_label("Metric").select_option("energy_rank")
    figure = chart(page, "Energy rank by step")
    expect(figure.get_by_role("switch")).to_have_text(["rank=2", "rank=16"])


def test_a_chart_hides_a_curve_changes_scale_zooms_and_fits(page):
    page.get_by_role("link", name="two").click()
    figure = chart(page, "Training curves")
    figure.get_by_role("switch", name="1").click()
    expect(figure.locator(LINES)).to_have_count(1)
    figure.get_by_role("button", name="linear scale").click()
    axis = figure.locator("[aria-label^='Y-axis']")
    expect(figure.get_by_role("button", name="log scale")).to_be_visible()
    assert "linear scale" in axis.get_attribute("aria-label")
    exported = fetched(page, figure.get_by_role("link", name="SVG")).decode()
    assert (exported.count('"line mark"'), "log scale" in exported) == (1, False)
    whole = ticks(figure, "X").all_text_contents()
    figure.get_by_role("button", name="+").click()
    expect(ticks(figure, "X")).not_to_have_text(whole)
    figure.get_by_role("button", name="fit").click()
    expect(ticks(figure, "X")).to_have_text(whole)
    page.set_viewport_size({"width": 420, "height": 800})
    page.wait_for_function("document.querySelector('svg.marks').getAttribute('width') <= 420")
    page.reload()
    expect(chart(page, "Training curves").locator(LINES)).to_have_count(1)
    assert page.evaluate("document.documentElement.scrollWidth") <= 420


def test_an_export_link_outlasts_an_extension(page, root, address):
    train(root / "growing", "rank=1,2 seq_len=8 trainer.max_steps=1")
    page.goto(f"{address}results?in=growing")
    link = chart(page, "Rank curve").get_by_role("link", name="SVG").evaluate("link => link.href")

    def drawn(url):
        return re.findall(r' d="(.*?)"', page.request.get(url).text())

    before = drawn(link)
    train(root / "growing", "rank=1,2 seq_len=4 trainer.max_steps=1")
    assert drawn(link) == before
    assert drawn(f"{address}export/rank_curve_1.svg?in=growing") != before
    page.goto("about:blank")
    shutil.rmtree(root / "growing")


def test_exports_follow_the_filter_and_the_order(page):
    page.get_by_role("link", name="lengths").click()
    page.get_by_label("Filter runs").fill("seq_len=4 rank>1")
    for _ in range(2):
        page.locator("#runs").get_by_role("button", name="rank", exact=True).click()
        page.wait_for_function("document.querySelector('[aria-sort]')")
    expect(page.locator("#runs td:nth-child(4)")).to_have_text(["3", "2"])
    expect(page.locator(".notice")).to_contain_text("leaves out 4 of 5 verdicts")
    runs, ranks, answers = (
        list(csv.DictReader(io.StringIO(fetched(page, link).decode())))
        for link in page.locator("#all-runs").get_by_role("link", name="CSV").all()
    )
    assert [row["rank"] for row in runs] == ["3", "2"]
    assert [(row["seq_len"], row["rank"]) for row in ranks] == [("4", "2"), ("4", "3")]
    assert [row["setting"] for row in answers] == ["seq_len=4"]


def test_charts_mark_their_targets_and_keep_their_bars(page, address):
    page.get_by_role("link", name="two").click()
    page.locator("#runs a").first.click()
    expect(chart(page, "What decides").locator("[aria-label^='target: 0.1']")).to_have_count(1)
    page.goto(f"{address}results?in=stored/certificate")
    expect(chart(page, "Proved floor")).to_contain_text("tolerance 0.5proved: rank >= 7")
    page.goto(f"{address}results?in=stored/audit")
    figure = chart(page, "What truncation costs")
    frame = figure.locator(".role-frame .background").first.bounding_box()
    bars = [bar.bounding_box() for bar in figure.locator(".mark-rule.role-mark line").all()]
    assert bars
    assert all(frame["y"] < b["y"] < frame["y"] + frame["height"] - b["height"] for b in bars)


def test_a_link_beside_the_results_is_no_damage(page, root):
    (root / "two" / "latest").symlink_to(root / "two" / "runs")
    (next((root / "two/runs").iterdir()) / "notes").symlink_to(root)
    page.reload()
    expect(page.locator("#entries tr[data-key=two] .state")).to_have_text("finished")
