import json
import re
from dataclasses import asdict
from pathlib import Path

import altair
import numpy as np
import pytest
import vl_convert
from helpers import QUICK, attention_data, rows, sweep

import minrank
from minrank.render import vega
from minrank.store.files import FORMAT, csv_text
from minrank.verdicts.evidence import Evidence
from minrank.verdicts.judge import judge


def verdict(losses, **criterion):
    """`losses` maps a rank to its seeds' losses; None stands for a diverged run."""
    runs = [
        minrank.Run(
            folder=Path(),
            run_id="",
            settings={"rank": rank, "seed": seed, "optimizer.lr": 0.1, "trainer.max_steps": 1},
            status="diverged" if loss is None else "ok",
            cause=None,
            solved=None,
            steps=1,
            metrics={"loss": loss},
            criterion=asdict(minrank.Criterion(**criterion)),
            signature=None,
            bound=None,
            spectrum=None,
            resumed_from=0,
            device="cpu",
            versions={},
            commit=None,
        )
        for rank, seeds in losses.items()
        for seed, loss in enumerate(seeds)
    ]
    return judge(Evidence(runs), {})


@pytest.mark.quick
@pytest.mark.parametrize(
    ("losses", "smallest", "failing", "untested", "words"),
    [
        ({2: [5], 4: [0.5]}, 4, 2, [3], "Rank 3 was not tried. Rank 2 was too small"),
        ({3: [5], 4: [5, 0.5, 5]}, 4, 3, [], "1 of 3 runs"),
        ({8: [0.5]}, 8, None, [*range(1, 8)], "try rank=2,5 too"),
        ({1: [0.5], 2: [5]}, 1, None, [], "rank 1 is enough"),
        ({1: [5], 2: [None], 3: [0.5]}, 3, 1, [2], "failed or diverged"),
        ({1: [9], 2: [5]}, None, 2, [], "try one above 2"),
        ({4: [5], 8: [5]}, None, 8, [], "stopped helping"),
        ({1: [None]}, None, None, [], "no verdict"),
    ],
)
def test_verdicts_against_a_target(losses, smallest, failing, untested, words):
    found = verdict(losses, target=1.0)
    assert (found.smallest_solving_rank, found.largest_failing_rank, found.untested_ranks) == (
        smallest,
        failing,
        untested,
    )
    assert words in found.sentence


@pytest.mark.quick
@pytest.mark.parametrize(
    ("losses", "smallest", "words"),
    [
        ({1: [10.2], 2: [10.09], 3: [10.0]}, 2, "10 at rank 3, the reference"),
        ({1: [30], 2: [10]}, 2, "A larger one may do better"),
        ({1: [80], 2: [80]}, 1, "may not suit"),
        ({1: [99], 2: [98]}, None, "no verdict"),
        ({4: [1]}, None, "no other rank"),
    ],
)
def test_relative_verdicts(losses, smallest, words):
    found = verdict(losses, baseline=100.0)
    assert found.smallest_solving_rank == smallest
    assert words in found.sentence


@pytest.mark.quick
def test_a_metric_can_be_maximised():
    assert (
        verdict({1: [0.5], 2: [0.7, 0.995]}, target=0.99, maximize=True).smallest_solving_rank == 2
    )


@pytest.mark.quick
def test_a_row_has_the_median_the_range_and_the_count():
    (row,) = verdict({2: [9, 0.5, None, 2]}, target=1.0).ranks
    assert (row.median, row.low, row.high, row.solved, row.ok, row.runs) == (2, 0.5, 9, 1, 3, 4)


def test_the_page_holds_valid_charts_that_draw():
    sweep(
        steps=60,
        rank=[1, 4],
        seed=[0, 1],
        grid={"seq_len": [4, 6]},
        settings={"task.tolerance": 0.9},
    )
    page = Path("out/report.html").read_text(encoding="utf-8")
    specs = [
        json.loads(text)
        for text in re.findall(r'<script type="application/json">(.*?)</script>', page)
    ]
    assert len(specs) == 7
    assert not re.search(
        r'<(script|link|img)[^>]* (src|href)="(?!data:)', page.replace(vega.bundle(), "")
    )
    for spec in specs:
        altair.LayerChart.validate(spec)
        assert 'aria-roledescription="line mark"' in vl_convert.vegalite_to_svg(spec)


def test_markup_in_names_stays_text(cli):
    for index, name in enumerate(("<img src=x onerror=alert(1)>.npz", "<!--<script>.npz")):
        np.savez(name, **dict(zip("XY", attention_data(2, size=20, seed=index), strict=True)))
        assert (
            cli("train", "-m", "task=file", f"task.path={name}", "rank=1,2", "out=<b>out", *QUICK)[
                0
            ]
            == 0
        )
    page = Path("<b>out/report.html").read_text(encoding="utf-8")
    assert "&lt;img src=x" in page
    assert not any(text in page for text in ("<img src=x", "<!--<script>", "<b>out"))


@pytest.mark.quick
def test_a_formula_stays_text_and_a_negative_number_stays_a_number():
    Path("table.csv").write_text(
        csv_text([{"name": "=1+1", "value": -2.5, "missing": float("nan")}])
    )
    assert rows(".", "table.csv") == [
        {"name": "'=1+1", "value": "-2.5", "missing": "", "format": str(FORMAT)}
    ]


def test_report_rebuilds_a_moved_sweep(cli):
    sweep(steps=20, rank=[1, 2])
    before = rows()
    Path("out").rename("moved")
    for name in ("results.csv", "summary.json", "report.html"):
        Path("moved", name).unlink()
    assert cli("report", "moved")[0] == 0
    assert rows("moved") == before
