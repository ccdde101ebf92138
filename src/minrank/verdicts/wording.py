"""The one place where a verdict's statements become text. Nothing reads that text back."""

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import groupby

from minrank.config.schema import show
from minrank.errors import counted
from minrank.verdicts import statements as says
from minrank.verdicts.evidence import COUNTED_SIZES
from minrank.verdicts.intervals import FEWEST_GROUPS

STATES = {"enough": "enough", "short": "too small", "undecided": "undecided"}
"""The words for a size's stored `state`."""

_DOUBTFUL_FRACTION = 0.5
_BASELINES = {
    "no_attention": "the same model without attention",
    "linear": "a linear fit",
    "last_value": "repeating the last value",
    "constant": "a constant",
}
_DOUBTS = {
    "sequences": "the test set is too small to tell",
    "seeds": "the seeds are too few to tell",
    "runs": "the runs so far do not settle it",
    "border": "the score is too near the border to tell",
}


@dataclass(frozen=True)
class Line:
    label: str
    """Such as `Proved:`, or nothing."""
    text: str

    def __str__(self) -> str:
        return f"{self.label} {self.text}".lstrip()


def sentence(lines: Iterable[Line]) -> str:
    return " ".join(map(str, lines))


def metric_name(metric: str) -> str:
    return "held-out loss" if metric == "loss" else metric.replace("_", " ")


def size_name(key: str) -> str:
    """Return the noun for a size's key.

    >>> size_name("rank"), size_name("model.value_size")
    ('rank', 'value size')
    """
    nouns = {"model.heads": "head count", "model.layers": "depth", "parameters": "parameter count"}
    return nouns.get(key, key.rpartition(".")[2].replace("_", " "))


def write(statement: says.Statement, size_key: str, metric: str) -> Line:
    noun, metric = size_name(size_key), metric_name(metric)
    # Counted sizes are judged on the frontier alone, and other models may lie beyond it.
    tried = "on the frontier" if size_key in COUNTED_SIZES else "tried"
    match statement:
        case says.Unfinished(reason=reason, at_budget=at_budget):
            how = "it stopped at its budget, since " * at_budget
            return Line("", f"The search is not finished: {how}{reason}.")
        case says.AttentionAddsNothing():
            return Line("", "Attention adds nothing to this model: it does as well without.")
        case says.NoUsableRun():
            return Line("", "There is no verdict, because every run failed or diverged.")
        case says.NothingToCompare(size=size):
            return Line(
                "",
                f"There is no verdict: the task has no target, and {noun} {size} has no other {noun} "
                f"to be compared with. Sweep the {noun}, or set task.target_loss.",
            )
        case says.NothingLearned():
            return Line("", f"There is no verdict: {_nothing_learned(statement, noun)}")
        case says.NoBetterThanChance(value=value, chance=chance):
            return Line(
                "",
                f"There is no verdict: the best run's {metric} of {value:.3g} is not clearly above "
                f"the {chance:.3g} of guessing. Try another model, more data or longer training.",
            )
        case says.WeakReference(baseline=baseline, size=size):
            return Line(
                "",
                f"There is no verdict: even at {noun} {size}, the model is clearly worse than "
                f"{_BASELINES[baseline]}. Try another model, more data or longer training.",
            )
        case says.Unsolved(largest=largest, best=best, best_size=size, target=target):
            return Line(
                "Trained:",
                f"no {noun} {tried} solves the task. The best {metric} is {best:.3g}, at {noun} {size}, "
                f"against a target of {target:.3g}. {_too_small(largest, noun)}",
            )
        case says.Answer():
            return Line("Trained:", _answer(statement, noun, tried))
        case says.Score():
            return Line("Score:", _score(statement, noun, metric))
        case says.Baselines(reference=reference, losses=losses):
            others = _joined([f"{loss:.4g} for {_BASELINES[key]}" for key, loss in losses.items()])
            return Line(
                "Baselines:", f"the reference's test loss is {reference:.4g}, against {others}."
            )
        case says.Accuracies(reference=reference, baselines=baselines):
            each = [
                f"{baselines[key]:.1%} for {name}"
                for key, name in _BASELINES.items()
                if key in baselines
            ]
            against = f", against {_joined(each)}" if each else ""
            return Line("Accuracy:", f"{reference:.1%} for the reference{against}.")
        case says.WithoutAttention():
            return Line("Without attention:", _without_attention(statement, metric))
        case says.Saves():
            return Line("Saves:", _saves(statement, noun))
        case says.Skipped(sizes=sizes):
            return Line("Skipped:", f"the model does not take {_sizes(noun, sizes).lower()}.")
        case says.OnFrontier():
            return Line("Frontier:", _on_frontier(statement, noun))
        case says.AtEqualSize():
            return Line(f"At {noun} {statement.size:,}:", _at_equal_size(statement, metric))
        case says.BuiltDifferently():
            return Line("Built differently:", _built_differently(statement))
        case says.FromScratch():
            return Line("From scratch:", _from_scratch(statement, noun))
        case says.LowerBound(size=size):
            return Line("Proved:", f"no {noun} under {size} can solve it.")
        case says.ProvedLimit(size=size, bound_name=name, limit=limit):
            return Line("Proved:", f"at {noun} {size} the {name} is {limit:.3g}.")
        case says.Constructed(size=size):
            return Line("Constructed:", f"{noun} {size} does solve it.")
        case says.Predicted(size=size):
            return Line("Predicted:", f"{noun} {size}.")
        case says.Tuned(key=key, values=values):
            chosen = ", ".join(f"{show(value)} at {noun} {size}" for size, value in values.items())
            return Line("Tuned:", f"the best {key} is {chosen}.")
        case says.TunedReference(values=values):
            chosen = " ".join(f"{key}={show(value)}" for key, value in values.items())
            return Line("Tuned:", f"the reference uses {chosen}.")
        case says.LinearIsBetter():
            return Line(
                "Caution:",
                "a linear fit does better than the reference, so another model may suit these data better.",
            )
        case says.OneSeed():
            return Line(
                "Caution:",
                "with one seed, the intervals do not cover seed noise. Add seed=0,1,2,3.",
            )
        case says.Overfits(size=size, best_step=best_step, steps=steps):
            return Line(
                "Caution:",
                f"the model overfits: at {noun} {size} it is best near step {best_step} of {steps}, "
                "which is the step judged. More data, model.dropout or optimizer=adamw may do better.",
            )
        case says.StillImproving(steps=steps):
            return Line(
                "Caution:",
                f"the reference was still improving at {steps:,} steps, so longer training may "
                "change the answer. Set trainer.max_steps higher.",
            )
        case says.OrderBlind():
            return Line(
                "Caution:",
                "the model cannot see the order of the positions. If that matters, set "
                "model.positions=learned.",
            )
        case says.TrySizes(sizes=sizes):
            return Line("Next:", f"try {size_key}={','.join(map(str, sizes))} too.")
        case says.TryLarger(largest=size, in_search=in_search):
            how = "raise find.max_rank" if in_search else f"try one above {size}"
            return Line(
                "Next:", f"{noun} {size} is the largest tried. A larger one may do better: {how}."
            )
        case says.LookElsewhere(because=because):
            why = (
                f"that is full {noun}"
                if because == "full"
                else f"a larger {noun} has stopped helping"
            )
            return Line("Next:", f"{why}, so look to the model, the data or the training.")
        case says.MoreEvidence():
            return Line("Next:", _more_evidence(statement, noun))
        case says.MoreGroups(groups=0):
            return Line("Next:", "these runs have no stored scores. Run their command again.")
        case says.MoreGroups(groups=groups, sequences=sequences):
            return Line(
                "Next:",
                f"give more data. {_test_set(sequences, groups).capitalize()} cannot show that a {noun} "
                f"is enough: that takes at least {FEWEST_GROUPS} independent ones.",
            )
        case says.Checkpoint(path=path):
            return Line("Checkpoint:", path)
        case says.CheckpointOnText(loss=loss, bits_per_byte=bits, stock_folder=folder):
            text = f"Its test loss is {loss:.4f} nats per token"
            text += f", or {bits:.4f} bits per byte." if bits else "."
            return Line("", text + f" transformers loads it from {folder}" * bool(folder))
    raise TypeError(f"{type(statement).__name__} has no wording")


def _joined(items: Sequence[str]) -> str:
    return " and ".join(filter(None, [", ".join(items[:-1]), items[-1]]))


def _sizes(noun: str, sizes: Sequence[int]) -> str:
    """Name sizes at the start of a sentence.

    >>> _sizes("rank", [3]), _sizes("rank", [1, 2, 5, 6, 7])
    ('Rank 3', 'Ranks 1, 2 and 5 to 7')
    """
    named: list[str] = []
    for _, pairs in groupby(enumerate(sizes), lambda pair: pair[1] - pair[0]):
        stretch = [size for _, size in pairs]
        named += [f"{stretch[0]} to {stretch[-1]}"] if len(stretch) > 2 else map(str, stretch)
    return f"{noun.capitalize()}{'s' if len(sizes) > 1 else ''} {_joined(named)}"


def _test_set(sequences: int, groups: int) -> str:
    grouped = f" in {counted(groups, 'group')}" if groups < sequences else ""
    return f"a test set of {counted(sequences, 'sequence')}{grouped}"


def _whole(explained: says.Explained) -> str:
    return "Y's variance" if explained.of_variance else "a constant guess's loss"


def _nothing_learned(s: says.NothingLearned, noun: str) -> str:
    explains = f"{max(s.explained.fraction, 0):.0%} of {_whole(s.explained)}"
    if s.by_chance:
        return (
            f"the run that validated best explains {explains} on the test set, which on so few "
            "sequences could be chance. Give more data."
        )
    return (
        f"the best run explains only {explains}, so this model found next to nothing at any {noun}."
    )


def _too_small(effort: says.Effort, noun: str) -> str:
    text = f"{_sizes(noun, [effort.size])} was too small in {counted(effort.runs, 'run')}"
    rates = f", at {effort.learning_rates} learning rates" if effort.learning_rates > 1 else ""
    return f"{text} of up to {effort.steps:,} steps{rates}." if effort.steps else f"{text}."


def _answer(s: says.Answer, noun: str, tried: str) -> str:
    if s.enough is None:
        said = [f"no {noun} is shown to be enough."]
    elif s.is_reference:
        said = [f"{noun} {s.enough}, the largest {tried}, is enough."]
        said += [] if s.undecided else [f"No smaller {noun} matched it."]
    else:
        how = ", with no training" if s.is_untrained else ""
        count = f" (in {s.solved[0]} of {counted(s.solved[1], 'run')})" if s.solved else ""
        said = [f"{noun} {s.enough} is enough{how}{count}."]
    if s.undecided:
        said.append(
            f"{_sizes(noun, s.undecided)} may be{' enough' * s.is_reference}: {_DOUBTS[s.doubt]}."
        )
    if s.untried:
        said.append(f"{_sizes(noun, s.untried)} {'were' if s.untried[1:] else 'was'} not tried.")
    if s.scouted:
        said.append(f"{_sizes(noun, s.scouted)} only steered the search, and got no verdict.")
    if s.failed:
        said.append(f"{_sizes(noun, s.failed)} failed or diverged in every run.")
    if s.too_small:
        said.append(_too_small(s.too_small, noun))
    return " ".join(said)


def _score(s: says.Score, noun: str, metric: str) -> str:
    found = f"{metric} {s.value:.4g} at {noun} {s.size}"
    found += f" (the best of {s.best_of} runs)" * (s.best_of > 1)
    test_set = _test_set(s.sequences, s.groups or 0) if s.sequences else None
    if (reference := s.reference) is None:
        if test_set and s.limit is not None:
            return f"{found}, on {test_set}. Its 95% limit of {s.limit:.4g} meets the target of {s.target:.4g}."
        return f"{found}, against a target of {s.target:.4g}."
    tolerance = f"{reference.tolerance:g}" + " of Y's variance" * reference.of_variance
    if reference.size != s.size:
        found += f", and {reference.value:.4g} at {noun} {reference.size}"
    text = f"{found}, the reference. Enough means within {tolerance} of it"
    if test_set:
        text += f", with 95% confidence over {counted(reference.seeds, 'seed')} and {test_set}"
    if explained := reference.explained:
        text += f". It explains {explained.fraction:.1%} of {_whole(explained)}"
        if explained.fraction < _DOUBTFUL_FRACTION and not explained.of_text:
            text += ", so the model may not suit the data"
    return f"{text}."


def _without_attention(s: says.WithoutAttention, metric: str) -> str:
    found = f"{metric} {s.value:.4g}"
    if s.lower is not None and s.upper is not None and math.isfinite(s.upper - s.lower):
        found += f" ({s.lower:.4g} to {s.upper:.4g})"
    return {
        "as well": f"{found}, which is within the tolerance.",
        "worse": f"{found}, so attention helps.",
        "undecided": f"{found}, so the data cannot tell whether attention helps.",
        "too weak": f"{found}. Neither model is shown to be good enough to tell whether attention helps.",
    }[s.outcome]


def _saves(s: says.Saves, noun: str) -> str:
    names = {"parameters": "parameters", "state_size": "state"}
    saved = [
        f"{1 - own / largest:.0%} of the {names[key]} ({own:,} against {largest:,})"
        for key, (own, largest) in s.counts.items()
    ]
    text = f"{_joined(saved)} of {noun} {s.largest_size}."
    if s.seconds:
        own, largest = (f"{1000 * seconds:.3g} ms" for seconds in s.seconds)
        text += f" A forward pass of one batch takes {own} against {largest}, on the CPU."
    return text


def _on_frontier(s: says.OnFrontier, noun: str) -> str:
    designs = "; ".join(f"{name} ({size:,})" for size, name in s.designs.items())
    answer = f" The smallest that is enough is {s.designs[s.answer]}." if s.answer else ""
    return f"by {noun}, nothing as small validated better than these: {designs}.{answer}"


def _at_equal_size(s: says.AtEqualSize, metric: str) -> str:
    found = (
        f"its {metric} differs by {s.difference:+.3g}"
        if s.difference
        else f"its {metric} is the same"
    )
    if s.lower is None or s.upper is None:
        relation = "is not told apart from" if s.difference else "ties with"
        return f"{s.other} {relation} {s.best}: {found}, with no interval."
    relation = "ties with" if s.lower <= 0 <= s.upper else "differs from"
    return f"{s.other} {relation} {s.best}: {found} (95% limits {s.lower:+.2g} to {s.upper:+.2g})."


def _built_differently(s: says.BuiltDifferently) -> str:
    each = []
    for key, by_model in s.values.items():
        alike = defaultdict(list)
        for model, values in by_model.items():
            alike[",".join(map(show, values))].append(model)
        told = (f"{value} for {' and '.join(models)}" for value, models in alike.items())
        each.append(f"{key} is {', '.join(told)}")
    return f"{'; '.join(each)}. Set a key to give all models one value."


def _from_scratch(s: says.FromScratch, noun: str) -> str:
    succeeds = "is within the tolerance" if s.is_relative else "meets the target"
    counts = "; ".join(
        f"{noun} {size} {succeeds} in {solved} of {counted(runs, 'run')}"
        if runs
        else f"{noun} {size} was not trained so"
        for size, (solved, runs) in s.runs.items()
    )
    return f"{counts}." + " The checkpoint was made from another run's model." * s.is_fine_tuned


def _more_evidence(s: says.MoreEvidence, noun: str) -> str:
    wanted = []
    if s.seeds:
        key = f"find.seeds={s.seeds}" if s.in_search else f"'seed=range({s.seeds})'"
        wanted.append(f"{s.seeds:,} seeds ({key})")
    if s.sequences:
        wanted.append(
            f"{s.sequences:,} test sequences" + (f" in {s.groups:,} groups" if s.groups else "")
        )
    if not wanted:
        return f"{noun} {s.size} lies so near the border that even 100 times the data may not decide it."
    return f"about {_joined(wanted)} in all would decide {noun} {s.size}."
