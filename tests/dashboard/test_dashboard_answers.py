"""What each answer says and offers, and the charts and exports beside it, in Chromium."""

import csv
import io
import re
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from helpers import STORED, attention_data, summary
from playwright.sync_api import expect
from shell import run_as_printed

import minrank
from minrank.cli.main import main
from minrank.config.run_settings import RunSettings
from minrank.store.run import RunFolder

LINES = ".chart [aria-roledescription='line mark']"
TEACHER = "task.dim=4 task.true_rank=2 task.train_size=200 optimizer.lr=0.1 task.tolerance=0.1"
RECALL = "task=mqar task.vocab_size=24 task.pairs=3 seq_len=12 task.train_size=64"


def run(out, line):
    return main([*line.split(), "logger=csv", "hydra.launcher.workers=1", f"out={out}"])


def lose_results(out, *ranks):
    for own in minrank.load_sweep(out).runs:
        if own.rank in ranks:
            (own.folder / "result.json").unlink()


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("secret-project")
    shutil.copytree(STORED / "3", root / "stored")
    for seed in range(3):
        run(root / f"run{seed}", f"train -m rank=1,2 seed={seed} {TEACHER} trainer.max_steps=60")
    return root


def chart(page, title):
    found = page.locator("figure", has_text=title).first
    expect(found.locator("svg.marks")).to_be_visible()
    return found


def axis(figure, name):
    return figure.locator(f"[aria-label^='{name}-axis']")


def download(page, link):
    response = page.request.get(link.evaluate("link => link.href"))
    assert response.ok
    return response


def rows_of(page, link):
    return list(csv.DictReader(io.StringIO(download(page, link).text())))


def run_what_is_offered(page):
    """Charts come and go meanwhile, and a page that asked for a gone one would log an error."""
    address, line = page.url, page.locator("#resume").text_content()
    page.goto("about:blank")
    assert run_as_printed(line, "/") == 0
    page.goto(address)
    return line


def test_an_undecided_search_has_one_statistic_and_a_command_that_narrows_it(page, root, address):
    x, y = attention_data(1, size=400, length=3, dim=3, outputs=2)
    np.savez("d.npz", X=x, Y=y)
    keys = "find.max_rank=2 find.seeds=4 find.method=bracket task.tolerance=0.02 optimizer.lr=0.1"
    run(root / "undecided", f"find task=file task.path=d.npz trainer.max_steps=20 {keys}")
    page.goto(f"{address}results?in=undecided")
    expect(page.locator(".verdict")).to_contain_text("the seeds are too few to tell")
    (before,) = minrank.load_sweep(root / "undecided").verdicts
    cells = page.locator(".tabulated td:nth-child(2)").all_text_contents()
    dots = chart(page, "Rank curve").locator("[aria-roledescription=point]").all()
    assert cells == [f"{dot.evaluate('dot => dot.__data__.datum.median'):.4g}" for dot in dots]
    expect(page.locator(".verdict")).to_contain_text(f"relative loss {cells[1]} at rank 2")
    run_what_is_offered(page)
    (after,) = minrank.load_sweep(root / "undecided").verdicts
    assert after.row(1).upper - after.row(1).lower < before.row(1).upper - before.row(1).lower


def test_a_search_stopped_at_its_budget_is_offered_a_larger_one(page, root, address):
    keys = "find.max_runs=1 find.seeds=1 find.predict=false trainer.max_steps=60"
    assert run(root / "budget", f"find {keys} {TEACHER}") == 1
    page.goto(f"{address}results?in=budget")
    expect(page.locator("#status .state")).to_have_text("stopped")
    expect(page.locator(".verdict")).to_contain_text("stopped at its budget")
    run_what_is_offered(page)
    expect(page.locator("#status .state")).to_have_text("finished")
    expect(page.locator("#resume")).to_have_count(0)


def test_a_killed_sweep_says_so_far_and_offers_the_commands_of_its_pending_runs(page, root):
    for ranks in ("1,2,4", "3,4", "2,4"):
        run("out", f"train -m rank={ranks} {TEACHER} trainer.max_steps=60")
    lose_results("out", 1, 3)
    out = Path(shutil.move("out", root / "it's $moved"))
    row = page.locator("#entries tr", has_text="$moved")
    expect(row).to_contain_text(re.compile(r"So far: .*2 of 4\s+2\s*so far", re.DOTALL))
    row.get_by_role("link").click()
    expect(page.locator(".so-far")).to_have_text("So far, from 2 of 4 runs:")
    (answer,) = rows_of(page, page.locator("#all-runs").get_by_role("link", name="CSV").last)
    assert list(answer.values())[:2] == ["2", "so far"]
    assert re.findall(r" rank=(\S+)", run_what_is_offered(page)) == ["1,2,4", "3,4"]
    assert (summary(out)["complete"], summary(out)["runs"]) == (True, 4)


def test_a_tie_is_a_tie_and_larger_models_are_not_called_untried(page, root, address):
    # Two spellings of one model tie exactly.
    keys = "model=deltanet model.heads=1 model.taps=null,4 rank=4,8,9 against=state_size"
    assert run(root / "tie", f"train -m {keys} {RECALL} trainer.max_steps=1") == 0
    page.goto(f"{address}results?in=tie")
    said = page.locator(".verdict").first
    expect(said).to_contain_text(re.compile(r"ties with .*is the same \(95% limits \S+ to \S+\)"))
    assert not re.search("beats|untested|largest tried", said.inner_text())
    figure = chart(page, "against state size")
    dots = figure.locator("[aria-roledescription=point][aria-label*='model:']").all()
    assert (len(dots), len({dot.get_attribute("d") for dot in dots})) == (6, 2)
    assert {dot.get_attribute("fill") for dot in dots} == {"transparent"}
    assert ">frontier<" in download(page, figure.get_by_role("link", name="SVG")).text()


@pytest.mark.parametrize(
    ("kind", "needed"),
    {
        "sweep": "To cover the noise of seeds",
        "search": "From scratch:",
        "prediction": "neither proved nor confirmed",
        "audit": "44% less",
        "certificate": "minrank verify",
        "shrink": "Decoding got slower",
        "reproduction": "criterion",
    }.items(),
)
def test_a_page_is_its_report_and_its_tables_export_numbers(page, root, address, kind, needed):
    def said():
        page.locator("details").evaluate_all("all => all.forEach((own) => own.open = true)")
        parts = "main > :is(h1, h2, h1 + p), .verdict, .problems, main li, main tr, .next"
        own = "#status, #all-runs, details:has(.wide), #settings"
        texts = page.locator(parts).evaluate_all(
            f"all => all.filter((e) => !e.closest('{own}')).map((e) => e.innerText)"
        )
        # What differs is where things lie: whole paths, against those from the report's folder.
        return [re.sub(r"'\S*'|, (run this|go to this).*", "", text, flags=re.S) for text in texts]

    out = root / "stored" / kind
    main(["report", str(out)])
    page.goto(f"{address}results?in=stored/{kind}")
    expect(page.locator("main")).to_contain_text(needed)
    live, charts = said(), page.locator(".chart").count()
    for link in page.get_by_role("link", name="CSV", include_hidden=True).all():
        for cell in (cell for row in rows_of(page, link) for cell in row.values()):
            if re.fullmatch(r"['\d\s.,%±/()+-]+|[\d.e+-]+ to .*", cell):
                float(cell)
    page.goto((out / "report.html").as_uri())
    assert (said(), page.locator(".chart").count()) == (live, charts)
    assert not re.search("secret-project|/example", page.locator("main").text_content())


def test_a_zoomed_chart_follows_its_run_and_exports_its_zoom(page, root, address):
    shutil.copytree(root / "run0", root / "live")
    (own, _) = minrank.load_sweep(root / "live").runs
    files, history = RunFolder(own.folder), own.history()
    lose_results(root / "live", 1)
    page.goto(f"{address}run?in=live&run={own.run_id}")
    figure = chart(page, "Losses")
    whole, dots = axis(figure, "X").get_attribute("aria-label"), figure.locator(".role-mark path")
    count = dots.count()
    figure.get_by_role("button", name="+").click()
    expect(axis(figure, "X")).not_to_have_attribute("aria-label", whole)
    zoomed = axis(figure, "X").get_attribute("aria-label")
    files.write_history([*history, history[-1] | {"step": 5000}])
    expect(dots).to_have_count(count + 2)
    assert axis(figure, "X").get_attribute("aria-label") == zoomed
    assert zoomed in download(page, figure.get_by_role("link", name="SVG")).text()
    figure.get_by_role("button", name="fit").click()
    expect(axis(figure, "X")).to_have_attribute("aria-label", re.compile(r"to 5,\d{3}"))


def test_an_overlay_keeps_its_zoom_across_metrics_and_hides_no_other_runs(page, root, address):
    ids = [own.run_id for own in minrank.load_sweep(root / "run0").runs]
    page.goto(f"{address}overlay?in=run0&tick={ids[0]}&tick={ids[1]}")
    figure = chart(page, "by step")
    figure.get_by_role("switch", name="rank=1").click()
    expect(figure.locator(LINES)).to_have_count(1)
    whole = axis(figure, "X").get_attribute("aria-label")
    figure.get_by_role("button", name="+").click()
    expect(axis(figure, "X")).not_to_have_attribute("aria-label", whole)
    zoomed = axis(figure, "X").get_attribute("aria-label")
    page.get_by_label("Metric").select_option("energy_rank")
    expect(axis(figure, "Y")).to_contain_text("energy rank")
    assert axis(figure, "X").get_attribute("aria-label") == zoomed
    run(root / "run0", f"train rank=3 {TEACHER} trainer.max_steps=60")
    third = minrank.load_sweep(root / "run0").runs[-1]
    page.goto(f"{address}overlay?in=run0&tick={ids[0]}&tick={third.run_id}")
    expect(chart(page, "by step").locator(LINES)).to_have_count(2)
    shutil.rmtree(third.folder)


def test_a_deleted_folder_drops_out_and_the_others_are_named_by_seed(page, root, address):
    shutil.copytree(root / "run0", root / "doomed")
    for name in ("doomed", "run1", "run2"):
        page.get_by_label(f"Compare {name}").check()
    shutil.rmtree(root / "doomed")
    expect(page.get_by_label("Compare doomed")).to_have_count(0)
    page.get_by_role("button", name="Compare").click()
    expect(page.get_by_role("switch")).to_have_text(["seed=1 (run1)", "seed=2 (run2)"])
    assert "doomed" not in page.url
    page.goto(f"{page.url}&in=doomed")
    expect(page.locator(".notice")).to_contain_text("no results named doomed")
    for link in page.get_by_role("link", name="CSV").all():
        assert [row["folder"] for row in rows_of(page, link)][-1] == "run2"


@pytest.fixture(scope="module")
def fourteen(root):
    """Accuracies near 1, at which only the third of 14 lengths is unsolved."""
    (own, _) = minrank.load_sweep(root / "run1").runs
    run(root / "fourteen", f"train rank=1 seed=1 {TEACHER} trainer.max_steps=60")
    shutil.rmtree(root / "fourteen/runs")
    criterion = own.criterion | {"metric": "accuracy", "target": 0.9995, "maximize": True}
    for length in range(2, 16):
        for rank in (1, 2, 3, 30, 32):
            spec = RunSettings.from_flat(own.settings | {"rank": rank, "seq_len": length})
            files = RunFolder(root / "fourteen/runs" / spec.run_id)
            shutil.copytree(own.folder, files.path)
            files.make_pending(spec)
            metrics = own.metrics | {"accuracy": 0.9999 if rank > 1 and length != 4 else 0.999}
            files.write_history([own.history()[-1] | metrics])
            files.write_result(
                replace(
                    own,
                    run_id=spec.run_id,
                    settings=spec.flat,
                    criterion=criterion,
                    metrics=metrics,
                )
            )


def test_a_heat_map_has_a_gap_where_nothing_solves_and_labels_that_differ(page, address, fourteen):
    page.goto(f"{address}results?in=fourteen")
    figure = chart(page, "Rank against")
    expect(figure.locator(LINES)).to_have_count(2)
    labels = figure.locator("[aria-label^='Gradient legend'] .role-legend-label text")
    expect(labels).to_have_text(["0.999", "0.9999"])
    link = chart(page, "Rank curve").get_by_role("link", name="PDF")
    assert "rank_curve_seq_len-2.pdf" in download(page, link).headers["content-disposition"]


def test_fourteen_curves_are_all_in_view_and_export_for_print(page, address, fourteen):
    page.goto(f"{address}compare?in=fourteen")
    figure = chart(page, "Rank curve")
    expect(figure.get_by_role("switch")).to_have_count(14)
    assert len({round(own.bounding_box()["y"]) for own in figure.get_by_role("switch").all()}) <= 3
    table = page.locator(".tabulated > div").first
    assert table.evaluate("box => box.scrollHeight <= box.clientHeight")
    drawing = download(page, figure.get_by_role("link", name="SVG")).text()
    page.goto("about:blank")
    page.set_content(drawing)
    lines = page.locator("[aria-roledescription='line mark']").all()
    assert len({line.get_attribute("stroke-dasharray") for line in lines}) == 8
    boxes = [own.bounding_box() for own in page.locator(".role-legend").all()]
    plot = page.locator(".role-frame .background").first.bounding_box()
    assert sum(box["height"] for box in boxes) <= plot["height"]
    assert all(box["x"] + box["width"] <= 234 + 8 for box in boxes)
    labels = page.locator("[aria-label^='X-axis'] .role-axis-label text")
    assert {label.get_attribute("opacity") for label in labels.all()} == {"1"}
