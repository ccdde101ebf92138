import html
import json
import random
import subprocess
import sys
from fractions import Fraction
from pathlib import Path

import pytest
from helpers import summary

from minrank import Witness
from minrank.certify.results import certificate_lines
from minrank.cli.main import main
from minrank.render.export import export_figure
from minrank.render.results import open_results
from minrank.render.tables import cell
from minrank.store.files import DamagedFile
from minrank.store.out import OutFolder
from minrank.theory.checker import MOST_BYTES
from minrank.theory.rounding import Ceiling, Floor, abbreviated


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    texts = {}
    for name, argument in (("code", "bits=24"), ("witness", "task=witness"), ("count", "bits=300")):
        out = tmp_path_factory.mktemp(name)
        assert main(["certify", argument, "seq_len=3", f"out={out}"]) == 0
        texts[name] = (out / "certificate.json").read_text()
    return texts


def certified(cli, arguments):
    assert cli("certify", *arguments.split(), "out=out")[0] == 0
    code, _, err = cli("verify", "out/certificate.json")
    assert (code, err) == (0, "")
    return json.loads(Path("out/certificate.json").read_text())


def refusal(cli, contents):
    Path("c.json").write_bytes(contents if isinstance(contents, bytes) else contents.encode())
    code, out, err = cli("verify", "c.json")
    assert (code, out, err.count("\n")) == (2, "", 1)
    return err


@pytest.mark.parametrize(
    ("arguments", "least", "most"),
    [
        ("bits=8", 2, 18),
        ("bits=12", 7, 80),
        ("bits=24", 50, 2626),
        ("bits=32 candidates=100", 136, 46_938),
        ("bits=48 candidates=4000", 600, 2**22),
        ("bits=100 candidates=100", 10_000, 2**45),
    ],
)
def test_bounds_at_length_three(cli, arguments, least, most):
    certificate = certified(cli, arguments)
    assert least <= certificate["lower_bound"] <= certificate["upper_bound"]
    assert summary()["constructed_rank"] == certificate["upper_bound"] <= most
    floors = [floor["error"] for floor in certificate["error_floors"]]
    assert floors == sorted(floors, reverse=True)
    for floor in certificate["error_floors"]:
        assert (floor["error"] >= 0.5) == (floor["rank"] < certificate["lower_bound"])
    assert ("existence" in summary()["sentence"]) == (certificate["kind"] == "existence")


@pytest.mark.parametrize(
    "arguments",
    [
        *("bits=1", "bits=2 seq_len=9 tolerance=0.1", "bits=5 seq_len=1", "bits=11 seq_len=5"),
        *("bits=16 seq_len=64", "bits=13 tolerance=0.031", "bits=27 tolerance=2 candidates=300"),
        *("bits=3 kind=existence", "bits=1 kind=existence", "bits=999 seq_len=2"),
        *("bits=1000 seq_len=1000", "task=witness seq_len=2", "task=witness bits=4"),
        *("task=witness bits=12 seq_len=4 tolerance=0.3", "task=witness bits=72"),
        *("task=witness bits=8 tolerance=9", "task=witness bits=8 seq_len=1000000"),
    ],
)
def test_the_checker_agrees_with_the_search(cli, arguments):
    certificate = certified(cli, arguments)
    assert 1 <= certificate["lower_bound"] <= certificate["upper_bound"]
    assert certificate["seq_len"] > 2 or certificate["upper_bound"] == 1


@pytest.mark.parametrize("arguments", ["bits=257", "bits=24 tolerance=0.001 kind=existence"])
def test_with_no_polynomials_the_upper_bound_is_all_words(cli, arguments):
    certificate = certified(cli, arguments)
    assert certificate["upper_bound"] == 2 ** certificate["bits"]
    assert "polynomials" not in certificate


def test_the_witness_is_pinned_between_19_and_20(made):
    certificate = json.loads(made["witness"])
    assert (certificate["lower_bound"], certificate["upper_bound"]) == (19, 20)
    asked = {"".join(map(str, x)) for x in Witness().splits[1]["x"][:, 0].int().tolist()}
    assert set(certificate["codewords"]) == asked


def with_word(certificate, word):
    return {"codewords": [*certificate["codewords"][:-1], word]}


def with_key_features(certificate, change):
    head = certificate["head"]
    return {"head": head | {"key_features": change(head["key_features"])}}


def with_polynomial(certificate, name, **changes):
    stated = certificate["polynomials"]
    return {"polynomials": stated | {name: stated[name] | changes}}


CHANGES = [
    ("code", lambda c: {"upper_bound": c["upper_bound"] - 1}, "upper_bound"),
    ("code", lambda c: {"polynomials": None}, "upper_bound"),
    ("code", lambda c: {"polynomials": c["polynomials"] | {"heavy": None}}, "25 values"),
    ("code", lambda c: with_polynomial(c, "light", degree=1), "no polynomial of degree 1"),
    ("code", lambda c: with_polynomial(c, "heavy", degree=9), "upper_bound"),
    ("code", lambda c: with_polynomial(c, "light", values=[7] * 11), "fails at 0 and 2"),
    ("code", lambda c: with_polynomial(c, "light", values=[0] * 11), "greater than 0"),
    ("code", lambda c: with_polynomial(c, "heavy", values=[7] * 14), "not positive"),
    ("code", lambda c: with_polynomial(c, "heavy", decay=1.4), "fails at a gap"),
    ("code", lambda c: with_polynomial(c, "heavy", decay=0), "1 or more"),
    ("count", lambda c: {"polynomials": {"light": {"degree": 0, "values": [1]}}}, "256 bits"),
    ("witness", lambda c: {"polynomials": {"light": {"degree": 0, "values": [1]}}}, "both"),
    ("code", lambda c: {"lower_bound": 51}, "proves 50"),
    ("code", lambda c: {"lower_bound": 49}, "proves 50"),
    ("code", lambda c: {"lower_bound": 50.5}, "lower_bound"),
    ("code", lambda c: {"lower_bound": "50"}, "lower_bound"),
    ("code", lambda c: {"lower_bound": True}, "lower_bound"),
    ("code", lambda c: {"roots": None}, "proves 43"),
    ("code", lambda c: {"roots": [1, 0]}, "under 1"),
    ("code", lambda c: {"seq_len": 2}, "proves 1"),
    ("code", lambda c: {"tolerance": 1.1}, "too near"),
    ("code", lambda c: {"tolerance": 0}, "above 0"),
    ("code", lambda c: {"tolerance": -0.5}, "tolerance"),
    ("code", lambda c: {"tolerance": float("nan")}, "tolerance"),
    ("code", lambda c: {"bits": 25}, "not 25 0s and 1s"),
    ("code", lambda c: {"bits": 10**9}, "bits"),
    ("code", lambda c: {"upper_bound": 60}, "upper_bound"),
    ("code", lambda c: {"format": 99}, "format"),
    ("code", lambda c: {"family": "witness"}, "witness's queries"),
    ("code", lambda c: {"kind": "existence"}, "least_gap"),
    ("code", lambda c: {"lower_bonud": 99}, "lower_bonud"),
    ("code", lambda c: {"codewords": []}, "needs codewords"),
    ("code", lambda c: {"codewords": c["codewords"] * 20}, "at most 40000"),
    ("code", lambda c: with_word(c, c["codewords"][3]), "repeats codewords[3]"),
    ("code", lambda c: with_word(c, "0" * 24), "another weight"),
    ("code", lambda c: with_word(c, "1" * 12 + "_" + "0" * 11), "0s and 1s"),
    ("code", lambda c: with_word(c, "1" * 12 + "\u0660" * 12), "0s and 1s"),
    ("code", lambda c: with_word(c, 4095), "codewords.2575"),
    ("code", lambda c: {"error_floors": [{"rank": 49, "error": 0.6}]}, "floor 0.6 at rank 49"),
    ("count", lambda c: {"lower_bound": c["lower_bound"] + 1}, "proves"),
    ("count", lambda c: {"least_gap": 1}, "too near"),
    ("count", lambda c: {"least_gap": 4000}, "proves 1"),
    ("count", lambda c: {"family": "witness"}, "witness's queries"),
    ("witness", lambda c: {"lower_bound": 20}, "proves 19"),
    ("witness", lambda c: {"upper_bound": 19}, "upper_bound"),
    ("witness", lambda c: {"head": None}, "upper_bound"),
    ("witness", lambda c: {"head": c["head"] | {"offset": 0}}, "wrong on an input"),
    ("witness", lambda c: with_key_features(c, lambda k: k[::-1]), "wrong on an input"),
    ("witness", lambda c: with_key_features(c, lambda k: k[1:]), "number of features"),
    ("witness", lambda c: with_key_features(c, lambda k: [[-v for v in r] for r in k]), "negative"),
    ("witness", lambda c: with_key_features(c, lambda k: [[0] * 20] * 24), "wrong on an input"),
]


@pytest.mark.parametrize(("name", "change", "reason"), CHANGES)
def test_a_changed_certificate_is_refused_with_the_reason(cli, made, name, change, reason):
    certificate = json.loads(made[name])
    assert reason in refusal(cli, json.dumps(certificate | change(certificate)))


@pytest.mark.quick
@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (lambda text: "", "not valid JSON"),
        (lambda text: text[:999], "not valid JSON"),
        (lambda text: b"\x80\x04junk", "not valid JSON"),
        (lambda text: "[" * 10**6, "not valid JSON"),
        (lambda text: "[1]", "no format"),
        (lambda text: text + " " * MOST_BYTES, "too large"),
        (lambda text: text.replace('"bits"', '"lower_bound": 99, "bits"'), "same key twice"),
        (lambda text: text.replace('"lower_bound": 19', '"lower_bound": ' + "9" * 9999), "JSON"),
        (lambda text: text.replace('"tolerance": 0.5', '"tolerance": 1e-999999999'), "decimals"),
        (lambda text: text.replace('"tolerance": 0.5', '"tolerance": 1e999999999'), "tolerance"),
        (lambda text: text.replace('"seq_len": 3,', ""), "seq_len"),
    ],
)
def test_a_malformed_file_is_refused_with_the_reason(cli, made, change, reason):
    assert reason in refusal(cli, change(made["witness"]))


def test_each_changed_entry_of_a_polynomial_is_refused(cli):
    certificate = certified(cli, "bits=16")
    for name, polynomial in certificate["polynomials"].items():
        for place in range(len(polynomial["values"])):
            values = list(polynomial["values"])
            values[place] += 1
            changed = certificate | with_polynomial(certificate, name, values=values)
            assert "no polynomial of degree" in refusal(cli, json.dumps(changed))


@pytest.mark.quick
@pytest.mark.parametrize("tolerance", ["0.4999999", "0.000000001", "0.123456789"])
def test_verify_states_the_tolerance_exactly(cli, tolerance):
    Path("c.json").write_text(
        '{"format":1,"family":"all_inputs","kind":"listed","bits":2,"seq_len":10000000,'
        f'"tolerance":{tolerance},"lower_bound":2,"codewords":["10","01"]}}'
    )
    assert f"rank >= 2 to keep every error under {tolerance}.\n" in cli("verify", "c.json")[1]


def test_certify_states_long_decimals_exactly(cli):
    out = cli("certify", "bits=4096", "tolerance=1000.129", "out=a")[1]
    assert "under 1000.129 " in out
    assert "under 1000.129 " in summary("a")["sentence"]
    out = cli("certify", "bits=4096", "tolerance=600", "seq_len=1001", "out=b")[1]
    floor = json.loads(Path("b/certificate.json").read_text())["error_floors"][0]["error"]
    assert float(cell(floor)) > floor
    assert f" 1  {floor}\n" in out
    table = open_results(OutFolder.open(Path("b"))).exhibits()[1]["error_floors"]
    assert floor - 1 < float(cell(table[1][1])) <= floor


@pytest.mark.quick
def test_rounding_is_to_the_safe_side():
    rng = random.Random(0)
    for count in (10**15 - 1, *(rng.getrandbits(rng.randint(41, 900)) for _ in range(300))):
        low, high = (Fraction(abbreviated(count, up=up).replace(",", "")) for up in (False, True))
        assert low <= count <= high <= low * Fraction(1001, 1000)
        value = rng.random() * 10 ** rng.randint(-9, 9)
        for spec in (".3g", ".1g", "g", ".2f", ".0f", ".2e", ".1%", ">9.4g"):
            texts = [format(number, spec) for number in (Floor(value), Ceiling(value))]
            low, high = (Fraction(t.strip("%")) / (100 if "%" in t else 1) for t in texts)
            assert low <= Fraction(str(value)) <= high
            assert format(value, spec) in texts


@pytest.mark.parametrize(
    ("arguments", "safe", "nearest"),
    [
        ("model=kernel task=witness rank=2", "1.34", "1.35"),
        (
            "model=sketch task=transcript seq_len=4 bits=8 rank=1 model.values=1 model.channel_bits=2",
            "0.149",
            "0.148",
        ),
    ],
)
def test_a_sweep_rounds_its_proved_limit_to_the_safe_side(cli, arguments, safe, nearest):
    out = cli("train", *arguments.split(), "trainer.max_steps=0", "logger=csv", "out=out")[1]
    assert f" {safe}\n" in out
    assert f" {nearest}\n" not in out
    header, row = open_results(OutFolder.open(Path("out"))).exhibits()[1]["ranks"]
    assert f"{row[header.index('proved limit')]:.3g}" == safe


def test_a_page_states_only_what_the_checker_accepts(cli):
    certificate = certified(cli, "bits=12")
    Path("out/certificate.json").write_text(json.dumps(certificate | {"lower_bound": 8}))
    results = open_results(OutFolder.open(Path("out")))
    for read in (results.listing, results.lines, results.exhibits):
        with pytest.raises(DamagedFile, match="its code proves 7"):
            read()


def test_large_bounds_are_rounded_apart():
    stated = {"family": "all_inputs", "bits": 99, "seq_len": 3, "tolerance": 0.5, "codewords": []}
    lines = certificate_lines(stated | {"lower_bound": 10**13 - 1, "upper_bound": 10**13 + 1})
    assert "rank >= 9.999e12 " in lines[0].text
    assert "rank 1.001e13 " in lines[1].text


@pytest.mark.parametrize(
    ("arguments", "marks"),
    [
        ("bits=12 tolerance=0.45", ["tolerance 0.45", "proved: rank >= ", "constructed: rank "]),
        ("bits=999", ["tolerance 0.5", "off the chart, constructed: rank 2^999"]),
    ],
)
def test_the_chart_marks_the_tolerance_and_the_bounds(cli, arguments, marks):
    lower = certified(cli, arguments)["lower_bound"]
    chart = open_results(OutFolder.open(Path("out"))).exhibits()[0]["error_floors"]()
    drawn = html.unescape(export_figure(chart, "svg").decode())
    assert all(mark in drawn for mark in marks)
    assert drawn.count('aria-roledescription="rule mark"') == (3 if lower < 2**53 else 1)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_saved_again_on_windows_still_holds(cli, made, encoding):
    Path("certificate.json").write_text(made["witness"], encoding=encoding, newline="\r\n")
    assert cli("verify", ".")[0] == 0


def test_a_certificate_needs_only_a_code_and_its_bound(cli):
    stated = {"format": 1, "family": "all_inputs", "kind": "listed", "bits": 12, "seq_len": 3}
    stated |= {"tolerance": 0.5, "codewords": ["111111000000", "000000111111"], "lower_bound": 2}
    Path("c.json").write_text(json.dumps(stated))
    assert "rank >= 2" in cli("verify", "c.json")[1]


def test_verify_imports_neither_torch_nor_the_search(made):
    Path("c.json").write_text(made["witness"])
    script = (
        "import sys; from minrank.cli.main import main; "
        "assert main(['verify', 'c.json']) == 0; "
        "print([m for m in sys.modules if m.startswith(('torch', 'minrank.theory.'))])"
    )
    printed = subprocess.check_output([sys.executable, "-c", script], text=True)
    assert printed.splitlines()[-1] == "['minrank.theory.checker', 'minrank.theory.rounding']"


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("certify task=teacher", "'min_ip' or 'witness'"),
        ("certify bits=0", "bits=0"),
        ("certify bits=5000", "4096"),
        ("certify bits=8,12", "must be a whole number"),
        ("certify bit=8", "Did you mean bits?"),
        ("certify tolerance=0.12345", "3 decimals"),
        ("certify bits=300 kind=listed", "kind=existence"),
        ("certify task=witness bits=23", "bits=24"),
        ("certify task=witness kind=existence", "one listed code"),
        ("verify", "one file"),
        ("verify absent.json", "No such file"),
    ],
)
def test_bad_arguments_get_one_line_and_write_nothing(cli, arguments, cause):
    code, out, err = cli(*arguments.split())
    assert (code, out, err.count("\n")) == (2, "", 1)
    assert cause in err
    assert not list(Path().iterdir())
