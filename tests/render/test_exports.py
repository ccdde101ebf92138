"""Every chart and table of odd results exports, at a size that fits a paper."""

import os
import random
import re
import shutil
import string
import subprocess
from dataclasses import replace
from pathlib import Path

import pytest
from helpers import ROOT, sweep

from minrank.config.run_settings import RunSettings
from minrank.dashboard.directory import ResultsDirectory
from minrank.dashboard.lists import Asked
from minrank.dashboard.pages import PaceWatcher, Pages
from minrank.render.charts import Figure, figure
from minrank.render.export import export_figure, export_table
from minrank.render.view import COLUMN_POINTS, View, for_paper, for_screen
from minrank.store.out import OutFolder
from minrank.sweeps.results import SweepResults
from minrank.verdicts.comparison import Comparison

STORED = ROOT / "tests/stored/2"
# Ranks, lengths, seeds, and the ways in which a run may end.
SHAPES = {
    "empty": (2, 2, 1, ["pending"]),
    "single": (1, 1, 1, ["solved"]),
    "unsolved": (3, 2, 2, ["unsolved"]),
    "failed": (2, 2, 1, ["failed", "diverged"]),
    "crowded": (
        9,
        14,
        1,
        ["solved", "unsolved", "unsolved", "zero", "failed", "diverged", "pending"],
    ),
}


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    return sweep(tmp_path_factory.mktemp("one"), 60, rank=2).runs[0]


def make_up(trained, shape, rng):
    """Store copies of one run under other settings, with made-up outcomes."""
    ranks, lengths, seeds, endings = SHAPES[shape]
    folder, metric = OutFolder.create(Path("out"), "", "sweep"), trained.criterion["metric"]
    folder.write_manifest("sweep")
    SweepResults(folder).write_comparison(Comparison(against="parameters" if lengths < 9 else None))
    chosen = rng.sample(range(1, rng.choice([12, 3000])), ranks)
    for length in rng.sample(range(2, rng.choice([20, 9000])), lengths):
        for rank, seed in ((rank, seed) for rank in chosen for seed in range(seeds)):
            spec = RunSettings.from_flat(
                trained.settings | {"rank": rank, "seq_len": length, "seed": seed}
            )
            files, ending = folder.run(spec.run_id), rng.choice(endings)
            shutil.copytree(trained.folder, files.path)
            files.make_pending(spec)
            value = {"solved": 10 ** rng.uniform(-9, -4), "zero": 0.0}.get(
                ending, 10 ** rng.uniform(-2, 3)
            )
            status = ending if ending in ("failed", "diverged") else "ok"
            rows = 0 if ending == "failed" else rng.randint(1, 3)
            files.write_history([row | {metric: value} for row in trained.history()[:rows]])
            if ending != "pending":
                outcome = {"status": status, "solved": value < 1e-3, "parameters": 32 * rank}
                outcome["metrics"] = trained.metrics | {metric: value} if status == "ok" else {}
                files.write_result(
                    replace(trained, run_id=spec.run_id, settings=spec.flat, **outcome)
                )
    return folder.run_ids()


def exhibits(name, run_ids=()):
    pages = Pages(ResultsDirectory(Path()), PaceWatcher(), [name], Asked(ticked=run_ids[:30]))
    shown = [pages.results()]
    if run_ids:
        shown += [pages.compare(), pages.overlay("loss"), *map(pages.run, run_ids[:2])]
    return [page.exhibits for page in shown]


def check_charts(charts, rng):
    # Numbered charts are alike but for their data.
    by_stem = {re.sub(r"_\d+$", "", name): name for name in rng.sample(list(charts), len(charts))}
    for name in by_stem.values():
        chart = charts[name]()
        curves = for_screen(chart, View())["usermeta"]["curves"]
        view = View(rng.choice([None, "log", "linear"]), rng.sample(curves, len(curves) // 2))
        on_screen = export_figure(for_screen(chart, view) | {"width": 500}, "svg").decode()
        on_paper = export_figure(for_paper(chart, view), "svg").decode()
        for drawing, widest in ((on_screen, 500), (on_paper, COLUMN_POINTS)):
            width, height = map(float, re.search(r'width="(.*?)" height="(.*?)"', drawing).groups())
            assert (width, 20 < height < 1300) == (widest, True), name
            assert not re.search(r"NaN|Infinity|undefined|…", drawing), name
        assert "role-title" not in on_paper
        assert min(map(float, re.findall(r'font-size="([\d.]+)px"', on_paper))) >= 7, name
        assert export_figure(for_paper(chart, view), "pdf").startswith(b"%PDF")
        assert export_figure(for_paper(chart, view), "png").startswith(b"\x89PNG")


def typeset(tables):
    """Return LaTeX's complaints about the tables, in an article."""
    if not shutil.which("pdflatex"):
        assert not os.environ.get("CI"), "CI must install LaTeX"
        pytest.skip("no LaTeX here; on Debian: apt-get install texlive-latex-recommended")
    body = "\n\n".join(export_table(table, "tex") for table in tables)
    Path("paper.tex").write_text(
        rf"\documentclass{{article}}\usepackage{{booktabs}}\begin{{document}}Tables.{body}\end{{document}}".replace(
            "Tables.", "Tables.\n\n", 1
        ),
        encoding="utf-8",
    )
    done = subprocess.run(
        ["pdflatex", "-interaction=nonstopmode", "paper.tex"], capture_output=True
    )
    assert done.returncode == 0, done.stdout
    return re.findall(rb"Overfull.*", done.stdout)


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize("shape", SHAPES)
def test_odd_results_draw_and_export(trained, shape, seed):
    rng = random.Random(f"{shape} {seed}")
    found = exhibits("out", make_up(trained, shape, rng))
    for charts, _ in found:
        check_charts(charts, rng)
    assert typeset(table for _, tables in found for table in tables.values()) == []


@pytest.mark.parametrize("kind", sorted(folder.name for folder in STORED.glob("*/")))
def test_every_kind_draws_and_exports(kind):
    shutil.copytree(STORED / kind, kind)
    ((charts, tables),) = exhibits(kind)
    check_charts(charts, random.Random(kind))
    assert typeset(tables.values()) == []


@pytest.mark.parametrize("gap", [1e-8, 1e-6, 1e-5, 1e-4, 1e-3, 1e-2])
def test_nearly_equal_values_get_ticks_that_differ(gap):
    rows = [{"x": x, "y": 0.2 + step * gap} for step, x in enumerate("abc")]
    svg = export_figure(figure(Figure(title="", x="x", y="y"), rows), "svg").decode()
    ticks = re.findall(r">([0-9.]+)</text>", svg)
    assert len(set(ticks)) == len(ticks) > 1


def test_an_axis_has_no_ticks_far_outside_its_values():
    rows = [{"x": x, "y": y} for x, y in (("a", 0.0), ("b", 0.4), ("c", 1.0))]
    svg = export_figure(figure(Figure(title="", x="x", y="y"), rows), "svg").decode()
    ticks = [
        float(tick.replace("\N{MINUS SIGN}", "-"))
        for tick in re.findall(r">(.?[0-9.]+)</text>", svg)
    ]
    assert (min(ticks), max(ticks)) == (0, 1)


def test_any_table_fits_an_article():
    rng = random.Random(0)
    alphabets = [string.ascii_lowercase + "  ", string.printable, "MW@%", string.digits, "fi.-(t) "]

    def text(longest):
        return "".join(rng.choices(rng.choice(alphabets), k=rng.randint(1, longest)))

    def column(rows):
        longest = rng.choice([4, 20, 200])
        draw = rng.choice(
            [lambda: text(longest), lambda: rng.gauss() * 10.0 ** rng.randint(-20, 9)]
        )
        return [text(30), *(rng.choice([draw(), draw(), None]) for _ in range(rows))]

    sizes = [(rng.randint(1, 12), rng.choice([0, 3, 50])) for _ in range(40)]
    tables = [
        list(zip(*(column(rows) for _ in range(count)), strict=True)) for count, rows in sizes
    ]
    assert typeset(tables) == []


@pytest.mark.quick
def test_headings_and_numbers_read_as_in_a_paper():
    written = export_table([["seq_len", "train_loss", "state_size"], [8, -1.5e-05, 3]], "tex")
    assert re.findall("[A-Z][a-z ]+[a-z]", written.partition("toprule")[2]) == [
        "Length",
        "Training loss",
        "State size",
    ]
    assert r"8 & $-1.5{\times}10^{-5}$ & 3 \\" in written
