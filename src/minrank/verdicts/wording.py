"""The one place where a verdict's statements become text. Nothing reads that text back."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from minrank.config.schema import show
from minrank.errors import counted
from minrank.verdicts import statements as says
from minrank.verdicts.intervals import FEWEST_GROUPS

_DOUBTFUL_SHARE = 0.5
_BASELINES = {
    "no_attention": "the same model without attention",
    "linear": "a linear fit",
    "constant": "a constant",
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
    match statement:
        case says.NoSoundRun():
            return Line("", "There is no verdict, because every run failed or diverged.")
        case says.NothingToCompare(size=size):
            return Line(
                "",
                f"There is no verdict: the task has no target, and {noun} {size} has no other {noun} "
                f"to be compared with (sweep the {noun}, or set task.target_loss).",
            )
        case says.NothingLearned(explained=explained, by_chance=True):
            return Line(
                "",
                "There is no verdict: the run that was best on the validation sequences explains "
                f"{explained.share:.0%} of {_whole(explained)} on the test sequences, which on so few "
                "could be chance. Give more data.",
            )
        case says.NothingLearned(explained=explained):
            return Line(
                "",
                f"There is no verdict: the best run explains only {max(explained.share, 0):.0%} of "
                f"{_whole(explained)}, so this model found next to nothing in the data at any {noun} tried.",
            )
        case says.Unsolved():
            return Line("", _unsolved(statement, noun, metric))
        case says.Solved():
            return Line("", _solved(statement, noun))
        case says.SearchUnfinished(reason=reason):
            return Line("", f"The search is not finished: {reason}. The same out resumes it.")
        case says.SearchUnsolved():
            return Line("Trained:", _search_unsolved(statement, noun))
        case says.SearchSolved():
            return Line("Trained:", _search_solved(statement, noun, metric))
        case says.Plausible():
            return Line("Trained:", _plausible(statement, noun))
        case says.Reference():
            return Line("", _reference(statement, noun, metric))
        case says.Confirmed():
            return Line("Confirmed:", _confirmed(statement, noun, metric))
        case says.Narrowing():
            return Line("To narrow it:", _narrowing(statement, noun))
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
        case says.OrderBlind():
            return Line(
                "Caution:",
                "the model cannot see the order of the positions. If that matters, set "
                "model.positions=learned.",
            )
        case says.TooFewGroups(groups=0):
            return Line(
                "To narrow it:", "these runs have no stored scores. Run their command again."
            )
        case says.TooFewGroups(groups=groups, sequences=sequences):
            return Line(
                "To narrow it:",
                f"the test set of {_test_set(sequences, groups)} is too small to show that a {noun} is "
                f"enough. That takes at least {FEWEST_GROUPS} independent ones.",
            )
        case says.Outdone(baseline=baseline, size=size):
            return Line(
                "",
                f"No {noun} is called, because the reference, at {noun} {size}, is clearly worse than "
                f"{_BASELINES[baseline]}. Try another model, more data or longer training.",
            )
        case says.Baselines(reference=reference, losses=losses):
            others = ", ".join(
                f"{loss:.4g} for {_BASELINES[name]}" for name, loss in losses.items()
            )
            return Line("Test loss:", f"{reference:.4g} for the reference, against {others}.")
        case says.WithoutAttention(outcome="as well"):
            return Line(
                "",
                "Attention adds nothing to this model: without it, the "
                f"{metric} is {_with_limits(statement)}, which is within the tolerance.",
            )
        case says.WithoutAttention():
            return Line("Without attention:", _without_attention(statement, metric))
        case says.FromScratch():
            return Line("From scratch:", _from_scratch(statement, noun))
        case says.Tuned(key=key, values=values):
            chosen = ", ".join(f"{show(value)} at {noun} {size}" for size, value in values.items())
            return Line("Tuned:", f"the best {key} is {chosen}.")
        case says.TunedReference(values=values):
            chosen = " ".join(f"{key}={show(value)}" for key, value in values.items())
            return Line("Tuned:", f"the reference did best with {chosen}.")
        case says.OnFrontier():
            return Line("Frontier:", _on_frontier(statement, noun))
        case says.LowerBound(size=size):
            return Line("Proved:", f"no {noun} under {size} can solve it.")
        case says.ProvedLimit(size=size, bound_name=name, limit=limit):
            return Line("Proved:", f"at {noun} {size} the {name} is {limit:.3g}.")
        case says.Constructed(size=size):
            return Line("Constructed:", f"{noun} {size} does solve it.")
        case says.Predicted(size=size):
            return Line("Predicted:", f"{noun} {size}.")
        case says.Checkpoint(path=path):
            return Line("Checkpoint:", path)
    raise TypeError(f"{type(statement).__name__} has no wording")


def _whole(explained: says.Explained) -> str:
    return "Y's variance" if explained.of_variance else "a constant guess's loss"


def _explains(explained: says.Explained) -> str:
    doubt = ", so the model may not suit the data" if explained.share < _DOUBTFUL_SHARE else ""
    return f"explains {explained.share:.1%} of {_whole(explained)}{doubt}"


def _tolerance(relative: says.Relative) -> str:
    unit = " of Y's variance" if relative.of_variance else ""
    return f"{relative.tolerance:g}{unit}"


def _listed(noun: str, sizes: Sequence[int]) -> str:
    """Return a subject and its verb.

    >>> _listed("rank", [3]), _listed("rank", [1, 2, 4])
    ('rank 3 is', 'ranks 1, 2 and 4 are')
    """
    if len(sizes) == 1:
        return f"{noun} {sizes[0]} is"
    return f"{noun}s {', '.join(map(str, sizes[:-1]))} and {sizes[-1]} are"


def _unsolved(s: says.Unsolved, noun: str, metric: str) -> str:
    text = (
        f"No {noun} tried solves the task: the best {metric} is {s.best:.3g}, "
        f"at {noun} {s.best_size}, against a target of {s.target:.3g}"
    )
    if s.levelled_off:
        return f"{text}; more {noun} has stopped helping, so look to the steps, data or model."
    return f"{text}; {noun}s above {s.largest_size} are untested."


def _solved(s: says.Solved, noun: str) -> str:
    seeds = f"{s.solved} of {counted(s.runs, 'seed')}"
    smallest = f"smallest trained {noun}" if s.any_steps else f"smallest {noun}, with no training,"
    if s.relative:
        clauses = [
            f"With no target the verdict is relative: {noun} {s.size} is the {smallest} "
            f"whose loss is within {_tolerance(s.relative)} of the best ({seeds})"
        ]
    else:
        clauses = [f"{noun.capitalize()} {s.size} is the {smallest} that solves the task ({seeds})"]
    if s.short_size:
        clauses.append(f"{noun} {s.short_size} fell short")
    if len(s.untested) == 1:
        clauses.append(f"{noun} {s.untested[0]} is untested")
    elif s.untested:
        clauses.append(f"{noun}s {s.untested[0]} to {s.untested[-1]} are untested")
    if s.broken:
        clauses[-1] += f" (every run at {noun} {', '.join(map(str, s.broken))} failed or diverged)"
    if s.relative and s.relative.is_largest:
        clauses.append(f"it is the largest {noun} tried, so a larger one may do better")
    if s.relative and s.relative.explained:
        clauses.append(f"the best run {_explains(s.relative.explained)}")
    return "; ".join(clauses) + "."


def _fell_short(short: says.FellShort, noun: str) -> str:
    return (
        f"{noun} {short.size} fell short in {counted(short.runs, 'run')}, with "
        f"{counted(short.learning_rates, 'learning rate')} and up to {short.steps} steps"
    )


def _search_unsolved(s: says.SearchUnsolved, noun: str) -> str:
    if s.ending == "stopped":
        return f"no {noun} so far solves the task; {_fell_short(s.short, noun)}."
    if s.ending == "full":
        advice = f"That is full {noun}, so {noun} is not what is missing: look to the model, the data or the training."
    else:
        advice = (
            f"That is the largest {noun} searched. Unless the curve is still improving, {noun} is "
            "not what is missing; if it is, raise find.max_rank."
        )
    return f"no {noun} solves the task; {_fell_short(s.short, noun)}. {advice}"


def _search_solved(s: says.SearchSolved, noun: str, metric: str) -> str:
    goal = "solves the task"
    if s.relative:
        goal = (
            f"comes within {_tolerance(s.relative)} of the best run (a relative verdict: {metric} "
            f"{s.relative.value:.4g}, with a reference at {noun} {s.largest_size})"
        )
    clauses = [f"{noun} {s.size} {goal} in {s.solved} of {s.runs} runs"]
    if s.short:
        clauses.append(_fell_short(s.short, noun))
    if s.untested:
        clauses.append(f"{counted(s.untested, f'smaller {noun}')} went untested")
    if s.relative and s.relative.explained:
        clauses.append(f"the best run {_explains(s.relative.explained)}")
    return "; ".join(clauses) + "."


def _plausible(s: says.Plausible, noun: str) -> str:
    if s.enough is None:
        clauses = [f"no {noun} is shown to be enough"]
    elif s.enough == s.low:
        clauses = [f"{noun} {s.enough} is the smallest that is enough"]
    else:
        clauses = [
            f"{noun} {s.enough} is enough, and the smallest that is lies from {s.low} to {s.enough}"
        ]
    if s.undecided:
        clauses.append(f"{_listed(noun, s.undecided)} undecided")
    if s.effort:
        clauses.append(_fell_short(s.effort, noun))
    elif s.short:
        clauses.append(f"{noun} {s.short} is short")
    return "; ".join(clauses) + "."


def _reference(s: says.Reference, noun: str, metric: str) -> str:
    text = (
        f"With no target the verdict is relative: enough means within {_tolerance(s.relative)} of "
        f"the reference at {noun} {s.size}, with 95% confidence over {counted(s.seeds, 'seed')} and "
        f"a test set of {_test_set(s.sequences, s.groups)}. Its {metric} is {s.relative.value:.4g}"
    )
    text += f", which {_explains(s.relative.explained)}." if s.relative.explained else "."
    if s.relative.is_largest:
        text += (
            " It is enough by definition, and nothing else is. It is also the largest "
            f"{noun} tried, so a larger one may do better."
        )
    return text


def _confirmed(s: says.Confirmed, noun: str, metric: str) -> str:
    found = f"the model chosen at {noun} {s.size} has {metric} {s.value:.4g}"
    return (
        f"{found} on a test set of {_test_set(s.sequences, s.groups)}; its 95% limit of "
        f"{s.limit:.4g} meets the target of {s.target:.4g}."
    )


def _test_set(sequences: int, groups: int) -> str:
    grouped = f" in {counted(groups, 'group')}" if groups < sequences else ""
    return counted(sequences, "sequence") + grouped


def _narrowing(s: says.Narrowing, noun: str) -> str:
    wanted = [
        f"{count:,} {what}"
        for count, what in ((s.seeds, "seeds"), (s.sequences, "test sequences"))
        if count
    ]
    if not wanted:
        return f"{noun} {s.size} lies so near the target that even 100 times the data may not decide it."
    return f"about {' and '.join(wanted)} in all would decide {noun} {s.size}."


def _with_limits(s: says.WithoutAttention) -> str:
    if s.lower is None or s.upper is None or math.isinf(s.upper - s.lower):
        return f"{s.value:.4g}"
    return f"{s.value:.4g} ({s.lower:.4g} to {s.upper:.4g})"


def _without_attention(s: says.WithoutAttention, metric: str) -> str:
    found = f"the same model has {metric} {_with_limits(s)}"
    return {
        "worse": f"{found}, so attention helps.",
        "undecided": f"{found}, so the data cannot tell whether attention helps.",
        "too weak": f"{found}. Neither is shown to be good enough to tell whether attention helps.",
    }[s.outcome]


def _from_scratch(s: says.FromScratch, noun: str) -> str:
    counts = "; ".join(
        f"{noun} {size} meets the target in {solved} of {counted(runs, 'fresh start')}"
        for size, (solved, runs) in s.starts.items()
    )
    return (
        f"{counts}. The checkpoint continues from another run's model."
        if s.reached_by_cut
        else f"{counts}."
    )


def _on_frontier(s: says.OnFrontier, noun: str) -> str:
    designs = "; ".join(f"{name} ({size:,})" for size, name in s.designs.items())
    answer = f" The smallest that is enough is {s.designs[s.answer]}." if s.answer else ""
    return f"by {noun}, each of these beats all that are no larger: {designs}.{answer}"
