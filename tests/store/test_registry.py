"""A new kind of result needs its own class and a line in the registry, and nothing else."""

from functools import partial
from pathlib import Path

from dashboard_client import dashboard

from minrank import registry
from minrank.render.charts import Figure, figure
from minrank.render.results import Results
from minrank.store.files import write_json
from minrank.store.out import OutFolder


class Squares(Results):
    def make_exhibits(self):
        points = [{"n": n, "square": n * n} for n in range(3)]
        chart = partial(figure, Figure(title="Squares", x="n", y="square"), points)
        return {"curve": chart}, {"squares": [["n", "square"], [3, 9]]}

    def rebuild(self):
        return "Rebuilt the squares.", True


def test_a_new_kind_reaches_report_and_the_dashboard(cli, monkeypatch):
    folder = OutFolder.create(Path("out"), "", "squares")
    folder.write_manifest("squares")
    write_json(folder.summary, {"complete": True, "sentence": "Nine is a square."})
    assert "Upgrade minrank" in cli("report", "out")[2]

    monkeypatch.setitem(registry.KINDS, "squares", f"{__name__}:Squares")
    code, printed, _ = cli("report", "out", "export=csv")
    assert (code, printed.splitlines()[0]) == (0, "Rebuilt the squares.")
    assert "3,9" in Path("out/tables/squares.csv").read_text()
    client = dashboard()
    for page in ("/", "/results?in=out"):
        assert "Nine is a square." in client.get(page).text
    assert client.get("/export/curve.json?in=out").json["title"]["text"] == "Squares"
