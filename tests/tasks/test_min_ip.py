"""The Min-IP tasks, the constructions that solve them, and the quantised sketch."""

import itertools
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import rows, summary, sweep

from minrank import KernelAttention, MinIp, MinrankError, Sketch, Transcript, Witness
from minrank.errors import UnsupportedRank
from minrank.models.constructions import (
    ConstructedKernel,
    ConstructedPolynomial,
    ConstructedSketch,
    ConstructedSoftmax,
    ConstructedWitness,
    tabulate,
)
from minrank.models.mixers.kernel import SketchMixer
from minrank.render.results import open_results
from minrank.signature import NONNEGATIVE_KERNEL, Traits
from minrank.store.out import OutFolder
from minrank.tasks.min_ip import stratified
from minrank.theory.certificates import best_code, constructed_rank
from minrank.theory.codes import all_words
from minrank.training.stopping import is_solved

IN_CLASS = frozenset([NONNEGATIVE_KERNEL])


def measure(model, task):
    with torch.no_grad():
        return task.metrics(model(task.splits[1]["x"]), task.splits[1])


def built(cls, task, rank, **options):
    return cls(signature=task.signature, rank=rank, **options)


@pytest.mark.quick
@pytest.mark.parametrize(
    ("task", "scored"),
    [
        (MinIp(bits=2), [0, 1, 2]),
        (MinIp(bits=70, seq_len=5, draws=200), range(5)),
        (MinIp(bits=9, causal=True, draws=200), [2]),
        (Witness(bits=8, seq_len=4), [0]),
        (Witness(bits=8, causal=True), [2]),
        (Transcript(bits=11, seq_len=4), [1, 2, 3]),
    ],
)
def test_targets_are_the_least_overlaps(task, scored):
    split = task.splits[1]
    assert len(task.splits[0]["x"]) == task.size
    assert len(split["x"].unique(dim=0)) == len(split["x"])
    for x, y in zip(split["x"].bool().tolist(), split["y"].tolist(), strict=True):
        ones = [{place for place, bit in enumerate(token) if bit} for token in x]
        assert y == [min(len(ones[i] & other) for other in ones) for i in scored]


@pytest.mark.quick
@pytest.mark.parametrize("bits", [1, 4, 12])
def test_pools_share_no_input_even_reordered(bits):
    train, held_out = (
        {tuple(sorted(map(tuple, x))) for x in split["x"].tolist()}
        for split in MinIp(bits=bits, inputs="pools", draws=3000, held_out=0.25).splits
    )
    assert not train & held_out
    assert len(held_out) == pytest.approx((len(train) + len(held_out)) / 4, abs=1)


def test_overlaps_are_stratified():
    x = stratified(9000, 2, 8, np.random.default_rng(0)).astype(int)
    weights, overlaps = x[:, 0].sum(1), (x[:, 0] * x[:, 1]).sum(1)
    assert set(weights) == {4, 5, 6, 7, 8}
    assert np.bincount(overlaps[weights == 6]) / sum(weights == 6) == pytest.approx(1 / 7, abs=0.03)
    assert x[:, 0].mean(0) == pytest.approx(0.75, abs=0.02)


def test_the_transcript_family_has_every_list_of_answers_once():
    answers = Transcript(bits=11, seq_len=4).splits[1]["y"].int().tolist()
    assert sorted(map(tuple, answers)) == list(itertools.product(range(3), repeat=3))


def test_an_error_of_exactly_a_half_is_wrong():
    task = MinIp(bits=1)
    measured = task.metrics(torch.full((8, 3, 1), 0.5), task.splits[1])
    assert measured["exact_accuracy"] == 0
    assert not is_solved(task.criterion, measured["max_error"])


def test_a_lower_bound_is_given_only_where_the_theorem_applies():
    assert Witness().bound(Traits(rank=7, classes=IN_CLASS)).limit == pytest.approx(0.98, abs=0.01)
    assert MinIp(bits=6, inputs="all").bound(Traits(rank=1, classes=IN_CLASS)).lower_bound == 2
    for task in (Witness(), MinIp(bits=4), Transcript()):
        assert task.bound(Traits(rank=7)) is None
    for task in (MinIp(bits=24), MinIp(bits=6, inputs="all", target_accuracy=0.9)):
        bound = task.bound(Traits(rank=1, classes=IN_CLASS))
        assert (bound.limit, bound.lower_bound) == (None, None)


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize(("bits", "n"), [(1, 3), (4, 3), (5, 3), (3, 4), (2, 7), (6, 2), (9, 1)])
def test_constructions_are_right_on_every_input(bits, n, causal):
    task = MinIp(bits=bits, seq_len=n, causal=causal)
    assert len(task.splits[1]["x"]) == 2 ** (bits * n)
    assert measure(built(ConstructedSoftmax, task, bits), task)["max_error"] <= 0.25
    kernel = built(ConstructedKernel, task, 1 if n <= 2 else 2**bits)
    assert measure(kernel, task)["max_error"] <= (1e-5 if n <= 2 else 0.25)
    assert NONNEGATIVE_KERNEL in kernel.traits.classes


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("n", [2, 3, 20])
def test_constructions_are_right_on_samples_of_64_bits(n, causal):
    task = MinIp(bits=64, seq_len=n, causal=causal, draws=2000 // n)
    assert measure(built(ConstructedSoftmax, task, 64), task)["max_error"] <= 0.25
    queries = task.splits[1]["x"][:, task.scored].flatten(0, 1)
    kernel = built(KernelAttention, task, len(queries) + 3)
    tabulate(kernel, queries)
    assert measure(kernel, task)["max_error"] <= 0.25
    if n == 2:
        assert measure(built(ConstructedKernel, task, 1), task)["max_error"] < 1e-4


@pytest.mark.parametrize(
    ("task", "rank"),
    [(Witness(), 20), (Witness(causal=True), 23), (Witness(seq_len=5), 24), (Witness(bits=12), 12)],
)
def test_the_searched_head_is_right_on_every_input_of_the_witness(task, rank):
    model = built(ConstructedWitness, task, rank)
    assert measure(model, task)["max_error"] < 0.5
    mixer, tokens = model.mixers[0], torch.randn(1, 200, task.bits)
    q, k = mixer.features(torch.cat([tokens, 2 * task.splits[1]["x"][None, :, 1] - 1], 1), None)
    assert q.shape[-1] == rank
    assert (q @ k.mT).min() >= 0


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize(("bits", "n"), [(1, 3), (3, 3), (5, 3), (3, 5), (8, 3), (7, 4), (8, 40)])
def test_the_polynomial_head_is_right_as_weights(bits, n, causal):
    task = MinIp(bits=bits, seq_len=n, causal=causal, draws=9000 // n)
    rank = task.bound(Traits(rank=1, classes=IN_CLASS)).constructed_rank
    model = built(ConstructedPolynomial, task, rank)
    assert rank < 2**bits
    assert measure(model, task)["max_error"] < 0.5
    assert NONNEGATIVE_KERNEL in model.traits.classes
    q, k = model.mixers[0].features(2.0 * torch.tensor(all_words(bits))[None].double() - 1, None)
    assert q.shape[-1] == rank
    assert (q @ k.mT).min() > 0


def test_the_polynomial_preset_solves_and_its_rank_is_charted_against_bits(cli):
    # At 5 bits the task lists all inputs. At 8 it draws pools, which the theorem is not about.
    arguments = ["+experiment=constructed_polynomial", "-m", "bits=5,8", "task.draws=2000"]
    assert cli("train", *arguments, "task.target_accuracy=null", "logger=csv", "out=out")[0] == 0
    chart = open_results(OutFolder.open(Path("out"))).exhibits()[0]["rank_needed_by_bits"]()
    assert {p["series"]: p["y"] for p in chart["datasets"]["points"] if p["x"] == 8} == {
        "proved lower bound, all inputs": best_code(8, 3).proof.rank(),
        "constructed": 18,
        "trained": 18,
    }
    assert summary()["verdicts"][1]["proven_lower_bound"] is None
    assert [row["solved"] for row in rows()] == ["true", "true"]


def test_the_constructed_rank_is_given_while_a_model_could_have_it():
    def reported(bits, n):
        return MinIp(bits=bits, seq_len=n).bound(Traits(rank=1, classes=IN_CLASS)).constructed_rank

    assert [reported(bits, 3) for bits in (8, 12)] == [constructed_rank(m, 3) for m in (8, 12)]
    assert (reported(999, 2), reported(999, 3), reported(40, 50)) == (1, None, None)


@pytest.mark.parametrize(("q", "s"), [(1, 1), (2, 3), (3, 4), (2, 20)])
def test_sending_each_count_is_exact(q, s):
    task = Transcript(seq_len=q + 1, bits=(q + 1) * s + 1 * (q > 1))
    model = built(ConstructedSketch, task, 1, values=q, channel_bits=s.bit_length())
    assert model.transcript_bits == q * np.ceil(np.log2(s + 1))
    assert measure(model, task)["max_error"] < 1e-3


def test_constructions_refuse_what_they_cannot_do():
    with pytest.raises(UnsupportedRank, match="rank=20 or more"):
        built(ConstructedWitness, Witness(), 19)
    with pytest.raises(UnsupportedRank, match="rank=256 or more"):
        built(ConstructedKernel, MinIp(), 255)
    with pytest.raises(UnsupportedRank, match="rank=18 or more"):
        built(ConstructedPolynomial, MinIp(), 17)
    with pytest.raises(MinrankError, match="up to bits=12"):
        built(ConstructedPolynomial, MinIp(bits=13), 999)
    with pytest.raises(MinrankError, match="constructed_kernel"):
        built(ConstructedPolynomial, MinIp(seq_len=2), 18)
    for options in ({"value_size": 3}, {"heads": 2}, {"layers": 2}, {"width": 8}):
        with pytest.raises(MinrankError, match="default heads"):
            built(ConstructedPolynomial, MinIp(), 18, **options)
    with pytest.raises(MinrankError, match="default heads"):
        built(ConstructedSoftmax, MinIp(), 8, heads=2)
    with pytest.raises(MinrankError, match="channel_bits=2"):
        built(ConstructedSketch, Transcript(), 1, channel_bits=1)


@pytest.mark.parametrize(
    "options",
    [
        {"channel_bits": 3, "features": "relu", "heads": 2},
        {"channel_bits": 1, "values": 1, "heads": 2, "layers": 2, "readout": "mlp"},
        {"channel_bits": 1, "values": 1, "normalise": True, "features": "elu", "positions": True},
        {"channel_bits": 1, "values": 1, "causal": True, "features": "signed", "width": 5},
    ],
)
def test_queries_learn_nothing_but_the_counted_transcript(options, monkeypatch):
    task, sent = Transcript(bits=30), []
    sketches = SketchMixer.sketches
    monkeypatch.setattr(SketchMixer, "sketches", lambda *a: sent.append(sketches(*a)) or sent[-1])
    torch.manual_seed(0)
    model = built(Sketch, task, 1, init_scale=0.3, **options)
    answers = model(task.splits[1]["x"])[:, 1:].detach().flatten(1)
    transcripts = torch.cat([sketch.detach().flatten(1) for sketch in sent], 1)
    assert transcripts.shape[1] * model.channel_bits == model.traits.transcript_bits
    assert len(transcripts.unique()) <= 2**model.channel_bits
    distinct, which = transcripts.unique(dim=0, return_inverse=True)
    assert 1 < len(distinct) < task.size
    for group in range(len(distinct)):
        assert np.ptp(answers[which == group].numpy(), axis=0).max() < 1e-5


def test_a_convolution_voids_the_count():
    assert built(Sketch, Transcript(), 1, conv=2).traits.transcript_bits is None


def test_trained_sketches_stack_and_stay_under_the_ceiling(cli):
    arguments = ["model=sketch", "task=transcript", "rank=1", "model.channel_bits=1,3", "seed=0,1"]
    arguments += ["trainer.max_steps=400", "logger=csv", "hydra.launcher.workers=1", "out=out"]
    code, out, err = cli("train", "-m", *arguments)
    assert code == 0
    assert "proved accuracy ceiling" in out
    assert "one run at a time" not in out + err
    starved = [row for row in rows() if row["transcript_bits"] == "2.0"]
    assert [float(row["proven_limit"]) for row in starved] == [0.25, 0.25]
    assert 1 / 16 < max(float(row["exact_accuracy"]) for row in starved) <= 0.25
    assert any(row["solved"] == "true" for row in rows())


def test_the_default_recipe_solves_the_witness():
    result = sweep(model="kernel", task="witness", rank=32)
    (verdict,) = result.verdicts
    found = verdict.proven_lower_bound, verdict.constructed_rank, verdict.smallest_solving_rank
    assert found == (19, 20, 32)


class Overclaims(ConstructedWitness):
    @property
    def traits(self):
        return Traits(rank=2, classes=IN_CLASS)


def test_a_run_under_its_floor_is_reported_as_a_bug(cli):
    target = f"model._target_={__name__}.Overclaims"
    code, out, _ = cli("train", "+experiment=constructed_witness", target, "logger=csv")
    assert code != 0
    assert "BUG" in out


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("task=min_ip task.inputs=all bits=64", "task.inputs=pools"),
        ("task=min_ip task.draws=1", "two pools"),
        ("task=min_ip seq_len=10000000000", "GB of memory"),
        ("task=witness bits=52", "Hadamard"),
        ("task=witness seq_len=1", "seq_len=2"),
        ("task=witness seq_len=10000000", "GB of memory"),
        ("task=transcript bits=2", "between 2 and bits"),
        ("task=transcript bits=1000000000 seq_len=1000000", "Lower seq_len"),
        ("task=witness model.features=taylor rank=20", "rank=15 or rank=21"),
    ],
)
def test_bad_settings_name_the_fix(cli, arguments, cause):
    code, _, err = cli("train", "model=kernel", *arguments.split())
    assert code == 2
    assert cause in err
