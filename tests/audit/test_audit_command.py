"""`minrank audit` as people use it: its files, its messages and W&B."""

import json
import os
import shutil
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import numpy as np
import pytest
import tiny_models as tiny
import torch
import transformers
from helpers import rows, summary
from shell import in_report, in_terminal, run_as_printed
from wandb_server import Server

from minrank.audit.files import AuditFolder
from minrank.audit.results import charts_of
from minrank.pretrained.windows import Repeats

SMALL = ["checkpoint=model", "text=a.txt", "context=32", "tokens=256", "out=out", "logger=csv"]


def audit_charts(out):
    return [chart.spec for chart in charts_of(AuditFolder.open(Path(out)).read_audit())]


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    return tiny.save(tiny.build("llama"), tmp_path_factory.mktemp("llama"))


@pytest.fixture(autouse=True)
def files(saved, in_empty_folder):
    shutil.copytree(saved, "model")
    Path("a.txt").write_text(tiny.prose(), encoding="utf-8")


def audit(cli, *arguments):
    given = {argument.partition("=")[0] for argument in arguments}
    return cli("audit", *(a for a in SMALL if a.partition("=")[0] not in given), *arguments)


def refusal(cli, *arguments):
    code, out, err = audit(cli, *arguments)
    assert (code, out, err.count("\n")) == (2, "", 1)
    assert not Path("out").exists()
    return err


def configure(**changes):
    path = Path("model/config.json")
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def test_texts_stand_side_by_side_and_their_names_stay_text(cli):
    name = "=1+1 <img src=x>.txt"
    Path(name).write_text(tiny.prose(seed=1), encoding="utf-8")
    code, out, _ = audit(cli, f"text=a.txt,{name}", "ranks=2,4", "loss_budget=0.5")
    assert code == 0
    result, scores, saving, step = out.split("\n\n")[-2].splitlines()
    assert "the budget of 0.5 nat" in result and "for the original" in scores
    assert "do not shrink" in saving and "apply_cut(model, 'out', text=" in step
    assert [row["text"] for row in rows(name="heads.csv")] == ["a.txt"] * 8 + [f"'{name}"] * 8
    cuts = rows(name="truncation.csv")
    assert {row["method"] for row in cuts} == {"none", "plain", "whitened", "allotted"}
    assert len({row["loss"] for row in cuts if row["method"] == "none"}) == 2
    assert (summary()["kind"], summary()["complete"]) == ("audit", True)
    assert summary()["settings"]["share"] == "group"
    assert "<img src=x>" not in Path("out/report.html").read_text()
    drawn = {spec["title"]["text"]: spec["data"]["values"] for spec in audit_charts("out")}
    assert [point["value"] for point in drawn["Static kernel"]] == [
        int(row["static_rank_99"]) for row in rows(name="heads.csv")[:8]
    ]


def test_an_unconfirmed_audit_is_offered_more_tokens(cli, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(
            "minrank.audit.measure.choose_rank", lambda *_: {"method": "plain", "rank": 1}
        )
        printed = audit(cli, "loss_budget=1e-9", "context=8", "tokens=512", "ranks=[1]")[1]
    assert "NOT confirmed" in printed
    assert in_terminal(printed).removesuffix("out") in in_report()
    before = summary()["texts"][0]["tokens"]["test"]
    assert run_as_printed(in_report(), "out") == 0
    assert summary()["texts"][0]["tokens"]["test"] > before
    assert "NOT confirmed" not in summary()["sentence"]


def test_the_same_out_resumes_and_a_report_needs_no_model(cli, monkeypatch):
    Path("b.txt").write_text(tiny.prose(seed=1), encoding="utf-8")
    audit(cli)
    with monkeypatch.context() as patch:

        def interrupt(*_):
            raise KeyboardInterrupt

        patch.setattr("minrank.audit.api.measure_text", interrupt)
        assert audit(cli)[0] == 0
        assert audit(cli, "text=[a.txt,b.txt]")[0] == 130
    assert (summary()["complete"], summary()["pending"]) == (False, ["b.txt"])
    assert cli("report", "out")[0] == 1
    next(Path("out/texts").glob("*.safetensors")).write_text("cut short")
    assert "audited again" in audit(cli, "text=[a.txt,b.txt]")[2]

    tiny.save(tiny.build("llama", seed=1), "other")
    assert "holds an audit of model" in audit(cli, "checkpoint=other")[2]
    shutil.rmtree("model")
    derived = [Path("out", name) for name in ("heads.csv", "truncation.csv", "report.html")]
    before = [path.read_bytes() for path in derived]
    for path in derived:
        path.unlink()
    assert cli("report", "out")[0] == 0
    assert [path.read_bytes() for path in derived] == before


def test_new_weights_in_the_same_folder_are_audited_anew(cli):
    audit(cli)
    before = summary()["texts"][0]["loss"]
    tiny.save(tiny.build("llama", seed=1), "model")
    audit(cli)
    assert summary()["texts"][0]["loss"] != before


def test_an_encoding_changes_no_result(cli):
    Path("b.txt").write_text(tiny.prose(), encoding="utf-16", newline="\r\n")
    audit(cli)
    audit(cli, "text=b.txt", "out=other")
    assert summary()["texts"][0]["truncation"] == summary("other")["texts"][0]["truncation"]


def test_a_copy_is_found_at_any_offset():
    tokens, earlier = np.random.default_rng(0).integers(9, size=1024), Repeats(256)
    for window in tokens[:512].reshape(2, 256):
        earlier.add(window)
    assert all(tokens[start : start + 256] in earlier for start in range(257))
    assert not any(tokens[start : start + 256] in earlier for start in range(385, 768))


def test_a_repeated_window_is_used_once(cli):
    once = "".join(letter * 31 for letter in "abcdefgh")
    for name, text in (("once", once), ("twice", 2 * once)):
        Path("a.txt").write_text(text)
        said = audit(cli, "tokens=null", f"out={name}")[1]
    assert "Left out as repeats: 8 windows" in said
    assert rows("once", "truncation.csv") == rows("twice", "truncation.csv")
    Path("a.txt").write_text("a" * 2000)
    assert "without repeats" in audit(cli)[2]


BAD = {
    "text=absent.txt": "No such file",
    "text=model": "is a folder",
    "text=model/model.safetensors": "binary",
    "text=": "text is needed",
    "text=short.txt": "too short",
    "checkpoint=./absent": "not a folder",
    "checkpoint=.": "no config.json",
    "checkpoint=a.txt": "is a file",
    "ranks=[4,9]": "size 8",
    "ranks=[0]": "greater than or equal to 1",
    "rank=4": "Did you mean ranks?",
    "loss_budget=-1": "greater than or equal to 0",
    "share=all": "'group' or 'head'",
    "context=100": "66 positions",
    "tokens=50": "too few",
    "device=cuda:99": "no such device",
    "dtype=int8": "float32",
    "logger=tensorboard": "does not exist",
    "logger.project=a": "not read by logger=csv",
}


@pytest.mark.parametrize("argument", BAD)
def test_bad_input_gets_one_line_and_writes_nothing(cli, argument):
    Path("short.txt").write_text("Too short.")
    assert BAD[argument] in refusal(cli, argument)


@pytest.mark.parametrize(
    ("lost", "cause"),
    [("tokenizer*", "tokenizer"), ("*.safetensors", "Cannot load the weights")],
)
def test_half_a_checkpoint_is_refused(cli, lost, cause):
    for path in Path("model").glob(lost):
        path.unlink()
    assert cause in refusal(cli)


def test_an_encoder_without_its_head_is_refused(cli):
    tiny.save(transformers.BertModel(tiny.build("bert").config), "headless")
    assert "language-model head" in refusal(cli, "checkpoint=headless")


@pytest.mark.parametrize(
    ("kind", "cause"),
    [("t5", "model type t5"), ("own", "model type own"), ("llama", "remote code")],
)
def test_unsupported_models_are_named_and_their_code_never_runs(cli, kind, cause):
    Path("model/own.py").write_text(f"open({str(Path('ran').absolute())!r}, 'w')")
    configure(model_type=kind, auto_map={"AutoConfig": "own.C", "AutoModelForCausalLM": "own.M"})
    assert cause in refusal(cli)
    assert not Path("ran").exists()


def test_pickled_code_never_runs(cli):
    class Code:
        def __reduce__(self):
            return os.mkdir, ("ran",)

    Path("model/model.safetensors").unlink()
    torch.save({"weight": Code()}, "model/pytorch_model.bin")
    assert "tensors alone" in refusal(cli)
    assert not Path("ran").exists()


def test_the_hubs_answers_are_told_apart(tmp_path):
    class EmptyHub(BaseHTTPRequestHandler):
        def do_HEAD(self):
            self.send_response(404)
            self.send_header("X-Error-Code", "RepoNotFound")
            self.end_headers()

        def log_message(self, *_):
            pass

    script = """
import sys, huggingface_hub.constants as hub
from minrank import MinrankError
from minrank.pretrained.loading import _locate
for hub.HF_HUB_OFFLINE in (False, True):
    try:
        _locate("nobody/nothing")
    except MinrankError as error:
        print(error)
"""
    with HTTPServer(("127.0.0.1", 0), EmptyHub) as hub:
        threading.Thread(target=hub.serve_forever, daemon=True).start()
        address = {"HF_ENDPOINT": f"http://127.0.0.1:{hub.server_port}", "NO_PROXY": "127.0.0.1"}
        variables = os.environ | address | {"HF_HOME": str(tmp_path), "HF_HUB_OFFLINE": "0"}
        said = subprocess.check_output([sys.executable, "-c", script], env=variables, text=True)
        hub.shutdown()
    missing, offline = said.splitlines()
    assert "no such model" in missing
    assert "cannot be reached" in offline


def test_without_transformers_the_names_load_and_the_message_says_how_to_install():
    script = f"""
import sys
sys.modules["transformers"] = sys.modules["huggingface_hub"] = None
import minrank
from minrank.cli.main import main
minrank.apply_cut, minrank.audit_model
sys.exit(main(["audit", *{SMALL}]))
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert (done.returncode, done.stderr.count("\n")) == (2, 1)
    assert "pip install '.[audit]'" in done.stderr


def test_an_offline_audit_syncs_its_tables_maps_and_curves(cli, monkeypatch):
    server = Server()
    monkeypatch.setenv("WANDB_BASE_URL", server.url)
    try:
        code, _, err = audit(cli, "logger=wandb", "logger.project=heads")
        assert (code, server.requests) == (0, 0)
        assert "minrank report out sync=true" in err
        monkeypatch.setenv("WANDB_API_KEY", "a" * 40)
        assert cli("report", "out", "sync=true")[0] == 0
    finally:
        server.stop()
    (run,) = server.runs.values()
    assert (run["project"], run["displayName"]) == ("heads", "audit model")
    tables = [json.loads(body) for path, body in server.uploads if path.endswith(".table.json")]
    (curves,) = (table for table in tables if table["columns"] == ["rank", "loss", "method"])
    assert [point[1] for point in curves["data"]] == [
        float(row["loss"]) for row in rows(name="truncation.csv")
    ]
    assert any("static_rank_99" in t["columns"] and len(t["data"]) == 8 for t in tables)
    maps = [body for path, body in server.uploads if "heat_maps" in path and b"<svg" in body]
    assert len(maps) == len(audit_charts("out")) - 1


def test_a_second_text_is_not_dropped_in_silence(cli):
    assert "write text=A,B" in refusal(cli, "text=a.txt", "text=b.txt")
