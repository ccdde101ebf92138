import csv
import io
import json
import re
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from dashboard_client import TOKEN, dashboard, signed_in
from helpers import STORED, attention_data, sweep
from playwright.sync_api import expect

from minrank.dashboard.app import make_app
from minrank.render.export import export_table
from minrank.store.files import FORMAT
from minrank.store.out import OutFolder

MARKUP = "=1+1 <img src=x onerror=alert(1)> & 50%_#"


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("results") / "inside"
    loose = {"task.tolerance": 0.3}
    sweep(root / "lengths", 100, rank=[1, 4, 10], grid={"seq_len": [4, 6]}, settings=loose)
    sweep(root / "nested" / MARKUP, 100, model="linear_qk", rank=[1, 2])
    broken = sweep(root / "broken", 1, rank=[1, 2, 3])
    (broken.runs[0].folder / "result.json").write_text("{")
    (broken.runs[1].folder / "result.json").write_text('{"format": 99}')
    shutil.copytree(root / "lengths", root.parent / "outside")
    (root / "link").symlink_to(root.parent / "outside")
    shutil.copytree(STORED / "1", root / "stored")
    shutil.copytree(STORED / "2/shrink", root / "stored/shrink")
    return root


def test_list_filter_and_compare(page):
    rows = page.locator("#entries tbody tr")
    expect(rows.filter(has_text="lengths")).to_contain_text("seq_len=4: Trained: rank 4 is enough")
    expect(rows.filter(has_text="broken")).to_contain_text("has problems")
    expect(rows.filter(has_text="link")).to_have_count(0)
    page.get_by_label("Filter").fill("trained_rank=4 runs=6")
    expect(rows.locator(".name a")).to_have_text(["lengths"])
    page.get_by_label("Compare lengths").check()
    page.get_by_label("Filter").fill("model=linear_qk")
    expect(rows).to_have_count(2)
    page.get_by_label(f"Compare nested/{MARKUP}").check()
    page.get_by_role("button", name="Compare").click()
    expect(page.locator(".chart [aria-roledescription='line mark']")).to_have_count(3)
    expect(page.get_by_role("switch", name=MARKUP)).to_be_visible()
    expect(page.locator("img")).to_have_count(0)


def test_sort_filter_and_open_a_run(page):
    page.get_by_role("link", name="lengths").click()
    expect(page.locator(".chart").nth(1)).to_contain_text("smallest that is enough")
    page.get_by_label("Filter runs").fill("rank>=4 seq_len=6")
    for order in (["4", "10"], ["10", "4"]):
        page.locator("#runs").get_by_text("rank", exact=True).click()
        expect(page.locator("#runs td:nth-child(4)")).to_have_text(order)
    page.locator("#runs a").first.click()
    expect(page.locator(".verdict")).to_contain_text("rank=10")
    expect(page.locator(".chart svg.marks")).to_have_count(4)
    expect(page.locator("body")).to_contain_text("Spectrum of the learned kernel")
    expect(page.locator("tr", has_text="task.true_rank")).to_contain_text("4")


def test_damaged_runs_are_flagged_and_the_rest_shows(page):
    page.get_by_role("link", name="broken").click()
    expect(page.locator(".problems")).to_contain_text("is damaged")
    expect(page.locator(".problems")).to_contain_text("Upgrade minrank")
    expect(page.locator("#runs tbody tr")).to_have_count(1)


@pytest.mark.parametrize(
    ("kind", "subject"),
    [
        ("search", "task=teacher"),
        ("prediction", "data.npz"),
        ("audit", "tiny-gpt2"),
        ("shrink", "tiny-gpt2"),
        ("certificate", "task=min_ip bits=12"),
    ],
)
def test_every_kind_opens_and_names_its_subject(page, kind, subject):
    page.get_by_role("link", name=f"stored/{kind}").click()
    expect(page.locator(".verdict")).to_contain_text(re.compile("rank|cache", re.IGNORECASE))
    expect(page.locator("h1 + p")).to_contain_text(subject)
    expect(page.locator(".chart svg.marks").first).to_be_visible()


def test_a_search_keeps_its_statements_apart(page):
    page.get_by_role("link", name="stored/search").click()
    expect(page.locator(".verdict b")).to_have_text(
        ["Trained:", "Score:", "Predicted:", "Checkpoint:"]
    )


def test_a_report_draws_with_no_server(page, root):
    page.goto((root / "nested" / MARKUP / "report.html").as_uri())
    expect(page.locator(".chart svg.marks")).to_have_count(2)
    expect(page.locator("h1")).to_have_text(MARKUP)


def test_charts_asked_for_at_once_do_not_mix(root):
    app = make_app(root, TOKEN)
    paths = [f"/export/{name}_1.json?in=lengths" for name in ("rank_curve", "training_curves")] * 20
    with ThreadPoolExecutor(4) as pool:
        assert len(set(pool.map(lambda path: signed_in(app).get(path).text, paths))) == 2


@pytest.mark.parametrize("value", [None, "text", [1], {}])
def test_no_damaged_field_hides_the_other_runs(root, value):
    shutil.copytree(root / "stored/sweep", "sweep")
    file, client = next(Path("sweep").rglob("result.json")), dashboard()
    stored = json.loads(file.read_text())
    for key in stored:
        file.write_text(json.dumps(stored | {key: value}))
        for path in ("/", "/results?in=sweep", "/export/rank_curve.json?in=sweep"):
            assert client.get(path).status_code == 200, key


def test_pages_follow_the_files_and_read_unchanged_ones_once(root, monkeypatch):
    shutil.copytree(root / "lengths", "sweep")
    client, readings, read = dashboard(), [], OutFolder.read
    monkeypatch.setattr(OutFolder, "read", lambda folder: readings.append(folder) or read(folder))

    def listed():
        return len(client.get("/export/runs.csv?in=sweep").text.splitlines()) - 1

    for path in ("/", "/results?in=sweep", "/export/rank_curve_1.json?in=sweep"):
        assert client.get(path).status_code == 200
    assert (listed(), [folder.path.name for folder in readings].count("sweep")) == (6, 1)
    first, second, third, *_ = Path("sweep/runs").iterdir()
    first.rename("aside")
    assert listed() == 5
    Path("aside").rename(first)
    assert listed() == 6
    (second / "result.json").write_text("{")
    assert listed() == 5
    (third / "history.csv").unlink()
    (third / "history.csv").symlink_to(root.parent / "outside/results.csv")
    assert listed() == 4
    assert "link" in client.get("/results?in=sweep").text


def test_a_running_sweep_is_marked(root):
    client = dashboard(root)
    assert "state running" not in client.get("/").text
    with OutFolder(root / "lengths").locked(print):
        assert client.get("/").text.count("state running") == 1


def test_nothing_outside_the_folder_is_served(root):
    client = dashboard(root)
    for name in ("../outside", str(root.parent / "outside"), "link", "lengths/../../outside", "\0"):
        for route in ("/results", "/report", "/compare", "/export/runs.csv"):
            assert client.get(route, query_string={"in": name}).status_code == 404
    run = next((root.parent / "outside/runs").iterdir())
    assert client.get("/run", query_string={"in": "broken", "run": str(run)}).status_code == 404
    assert client.get("/", headers={"Host": "elsewhere.example"}).status_code == 400
    shutil.copytree(root / "lengths", "copy")
    Path("copy/report.html").unlink()
    Path("copy/report.html").symlink_to(root.parent / "outside/report.html")
    assert dashboard().get("/report?in=copy").status_code == 404


def test_exports(root, cli):
    client = dashboard(root)
    for kind, magic in (("pdf", b"%PDF"), ("svg", b"<svg"), ("png", b"\x89PNG")):
        assert client.get(f"/export/heat_map_seq_len_1.{kind}?in=lengths").data.startswith(magic)
    table = list(csv.DictReader(io.StringIO(client.get("/export/ranks.csv?in=lengths").text)))
    assert [(row["seq_len"], row["rank"]) for row in table] == [
        (n, r) for n in "46" for r in ("1", "4", "10")
    ]
    for index, name in enumerate((f"{MARKUP}.npz", "plain.npz")):
        np.savez(name, **dict(zip("XY", attention_data(2, size=20, seed=index), strict=True)))
        sweep(steps=1, data=name, rank=1)
    assert cli("report", "out", "export=svg,tex")[0] == 0
    assert Path("out/figures/rank_curve_task.path-plain.npz.svg").exists()
    assert (
        r"\textless{}img src=x onerror=alert(1)\textgreater{} \& 50\%\_\#"
        in Path("out/tables/runs.tex").read_text()
    )


def test_formulas_and_commands_stay_text():
    table = [["name", "value"], ["=1+1", -2.0], [r"[\input{a}^^5c", 3]]
    assert export_table(table, "csv").splitlines()[1] == f"'=1+1,-2.0,{FORMAT}"
    assert (
        r"{[}\textbackslash{}input\{a\}\textasciicircum{}\textasciicircum{}5c & 3 \\"
        in export_table(table, "tex")
    )


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("", "no outputs folder here"),
        ("absent", "not a folder"),
        (". port=70000", "65535"),
        (". prot=1", "port"),
    ],
)
def test_bad_input(cli, arguments, cause):
    code, _, err = cli("dashboard", *arguments.split())
    assert code == 2
    assert cause in err


def test_a_port_in_use_is_named(cli, address):
    assert "Choose another" in cli("dashboard", ".", f"port={address.split(':')[2].strip('/')}")[2]
