"""One model on one task, while the search for its smallest size goes on."""

import math
from collections.abc import Generator, Sequence
from contextlib import suppress
from dataclasses import replace

from minrank.config.build import checked_task, is_users_module
from minrank.config.catalog import Settings
from minrank.config.complete import EPOCHS, Hashes, complete
from minrank.config.run_settings import RunSettings
from minrank.config.schema import locate
from minrank.errors import MinrankError, did_you_mean
from minrank.models.backbone import Backbone
from minrank.models.pretraining import Transformers
from minrank.models.user import UserModel, arguments_of
from minrank.prediction.api import predict_task
from minrank.prediction.selection import MOST_HEADS
from minrank.search.bracket import Bracket
from minrank.search.descent import bracket_rounds, descend, make_safe, next_size_from_scratch
from minrank.search.keys import SearchKeys, SearchMethod
from minrank.search.ladder import RATES, Ladder, tune
from minrank.search.recipe import beyond_the_rates, is_cut_short, lengthen
from minrank.search.results import question_asked, question_of
from minrank.search.sizes import LARGEST_REFERENCE, Sizes
from minrank.search.study import Changes, Rounds, Study, Trial
from minrank.store.run import Run
from minrank.tasks.base import Task
from minrank.verdicts.evidence import SearchFacts
from minrank.verdicts.verdict import Verdict

_NARROW = 32
_MOST_PREDICTED = 50_000 * _NARROW**2
"""Past this many sequences times width squared, a prediction takes longer than the runs it saves."""
_SEEDS, _SEEDS_FOR_INTERVALS = 2, 4
_VALIDATION = 0.2
_SHORT_CONVOLUTION = 3
_NARROWEST_TUNED, _WIDEST_TUNED = 32, 128


class SearchState:
    """Reads what is proved and predicted, picks a way to search, and follows it round by round.

    It sees the task's public bounds, its X and Y, and results. Never its planted rank.
    """

    def __init__(
        self,
        point: Settings,
        search: SearchKeys,
        memory: int,
        hashes: Hashes,
        earlier: Sequence[SearchFacts],
    ) -> None:
        """`earlier` are the searches that the folder holds. One that is asked again keeps its method."""
        self.search, self.key = search, search.key
        self.point = point = _with_users_size(point, self.key)
        self.spec = complete(point, hashes)
        _require_size_key(self.key, point, self.spec, hashes)
        task = checked_task(self.spec.task, memory)
        self.sizes = Sizes(self.spec, task, self.key, search.max_rank)
        self.model, self.is_users = self.sizes.some_model, self.sizes.is_users
        self.signature, self.relative = task.signature, task.criterion.target is None
        self.adapts = self.is_users or task.streams
        """Whether no recipe is known for this model and these data, so that the search finds one."""
        self.sets_rate = not (isinstance(self.model, UserModel) and self.model.has_own_optimizer)
        self.lengthens = self.adapts and all(
            point.get(key) is None for key in ("trainer.max_steps", EPOCHS)
        )
        if (
            point.get("trainer.validation") is None
            and not self.spec.trainer.validation
            and _needs_validation_set(task)
        ):
            self.point = point | {"trainer.validation": _VALIDATION}
            self.spec = complete(self.point, hashes)
        self.validates = self.spec.trainer.validation is not None
        self.confirms = not self.validates and not self.relative and task.draws_fresh

        bound = task.bound(self.model.traits) if self.key == "rank" else None
        self.proven = bound.lower_bound if bound else None
        self.constructed = bound.constructed_rank if bound else None
        self.predicted = search.predicted_rank or self._predict(task)
        # Our prediction for a file has seen all of it, and so must not choose what is tried.
        self.guess = search.predicted_rank if self.validates else self.predicted
        self.question = question_of(self.spec.flat, self.key)
        before = [facts.method for facts in earlier if question_asked(facts) == self.question]
        self.method, self.why_bracket = self._method(before)
        seeds = _SEEDS_FOR_INTERVALS if self.relative else _SEEDS
        self._known_sizes: dict[Changes, list[int]] = {}
        self.study = Study(size_key=self.key, sizes=self._sizes(()), seeds=search.seeds or seeds)
        self.ladder: Ladder | None = None
        self.tuned: Settings = {}
        self._usual = Trial(0, 0)
        """The rate and the length that trials are multiples of."""
        self._tuning: list[Run] = []
        self._still_improving = False
        self._rounds = self._choose_rounds()
        self._wanted: list[Trial] = []
        self._from_scratch: list[Trial] = []

    def next(self) -> list[Trial]:
        """Return the trials that the search waits for, or none if it is over."""
        while not (missing := [t for t in dict.fromkeys(self._wanted) if t not in self.study.runs]):
            if (trials := next(self._rounds, None)) is None:
                return []
            self._wanted = trials
        return missing

    def next_from_scratch(self, verdict: Verdict) -> list[Trial]:
        """Return trials that show where training from scratch works, given the finished verdict.

        Users will train from scratch, and the test part may have moved the answer to a size that
        was only ever truncated from a larger model.
        """
        if verdict.attention_helps is False:
            return []
        size = next_size_from_scratch(verdict, self.study.sizes)
        like = self.ladder.reference if self.ladder else Trial(0, 0)
        trials = (
            [replace(like, rank=size, seed=seed) for seed in range(self.study.seeds)]
            if size
            else []
        )
        trials = [trial for trial in trials if trial not in self.study.runs]
        if self.study.spent(trials) > self.search.max_runs:
            return []
        self._from_scratch += trials
        return trials

    def settings(self, trial: Trial) -> Settings:
        usual, length = self.spec.optimizer.lr, trial.length * self._usual.length
        rate = trial.rate * self._usual.rate if self.sets_rate else 1
        own = {
            self.key: trial.rank,
            "seed": (self.spec.seed + trial.seed) % 2**32,
            "optimizer.lr": usual if rate == 1 else float(f"{usual * rate:.3g}"),
            "trainer.max_steps": math.ceil(round(self.spec.trainer.max_steps * length, 6)),
            "trainer.start_from": trial.parent,
        }
        return self.point | own | dict(trial.changes)

    def facts(self, stopped: str | None) -> SearchFacts:
        runs = self.study.runs
        later = [trial for trial in self._from_scratch if trial in runs]
        judged, controls = [trial for trial in runs if trial not in later], []
        if self.relative:
            judged = self.ladder.judged() if self.ladder else []
            controls = self.ladder.controls() if self.ladder else []
        return SearchFacts(
            run_ids=list(
                dict.fromkeys(r.run_id for r in [*self._tuning, *map(runs.get, judged)] if r)
            ),
            control_ids=[runs[trial].run_id for trial in controls],
            unjudged_ids=[
                run.run_id for t, run in runs.items() if t not in judged + controls + later
            ],
            scratch_ids=[runs[trial].run_id for trial in later],
            ranks=list(self.study.sizes),
            full_rank=self.model.full_rank if self.key == "rank" else None,
            predicted_rank=self.predicted,
            stopped=stopped,
            settings=self.spec.flat,
            size_key=self.key,
            method=self.method,
            compares=self.relative,
            tuned=self.tuned,
            rejected=self._rejected(),
            scouted=sorted({t.rank for t in runs}) if self.ladder and self.ladder.scouts else [],
            still_improving=self._still_improving,
            runs_needed=self.study.spent([t for t in {*self._wanted} if t not in runs]),
        )

    def _rejected(self) -> list[int]:
        """The manual has the sizes that a built-in mixer takes."""
        if isinstance(self.model, Backbone):
            return []
        return sorted(size for size in self.sizes.rejected if size < self.study.sizes[-1])

    def _choose_rounds(self) -> Rounds:
        if self.relative:
            yield from self._tune_and_compare()
            return
        study = self.study
        if self.adapts:
            # From here on, the reference's rate and budget are the usual ones.
            self._usual = replace((yield from self._tune({})), changes=())
            self._tuning, study.runs = list(study.runs.values()), {}
        bracket = Bracket(
            ranks=study.sizes,
            start=self._start(),
            seeds=study.seeds,
            guessed=bool(self.guess),
        )
        if self.method == "descent":
            yield from descend(study, self.guess, bracket)
        else:
            yield from bracket_rounds(study, bracket)
        if self.confirms or self.validates:
            yield from make_safe(study, truncates=self.method == "descent")

    def _tune(self, choices: Settings) -> Generator[list[Trial], None, Trial]:
        """Return the reference's first run."""
        study, tune_rate = self.study, self.sets_rate and self.point.get("optimizer.lr") is None
        rates = self._rates if tune_rate else ()
        reference = yield from tune(study, choices, rates, lambda c: self._sizes(c)[-1])
        if self.adapts and tune_rate:
            reference = yield from beyond_the_rates(study, reference)
        if self.lengthens:
            yield [reference]
            reference = yield from lengthen(study, reference)
            self._still_improving = is_cut_short(study, reference)
        chosen = self.settings(reference)
        self.tuned = {key: chosen.get(key) for key in choices}
        if tune_rate:
            self.tuned["optimizer.lr"] = chosen["optimizer.lr"]
        if self.lengthens:
            self.tuned["trainer.max_steps"] = chosen["trainer.max_steps"]
        return reference

    @property
    def _rates(self) -> Sequence[float]:
        """The usual rate for sentences suits real text. A task that is more like a rule needs more."""
        if self.signature.sentences:
            return 1.0, 3.0, 10.0
        return (1.0, 0.3, 2.0) if self.signature.horizon else RATES

    def _tune_and_compare(self) -> Rounds:
        reference = yield from self._tune(self._untuned())
        self.study.sizes = self._sizes(reference.changes)
        self.ladder = Ladder(
            study=self.study,
            reference=reference,
            truncates=self.method == "descent",
            has_control=isinstance(self.model, Backbone | Transformers)
            and self.spec.flat.get("model.attention", False) is None,
            most_runs=self.search.max_runs,
            scouts=self.is_users,
            retries=self.is_users and self.lengthens,
        )
        yield from self.ladder.rounds()

    def _untuned(self) -> Settings:
        """Return a value to try for the positions and the width, where they are null."""
        if not isinstance(self.model, Backbone) or self.signature.given_values:
            return {}
        if self.signature.sentences or self.signature.horizon:  # The defaults are made for these.
            return {}
        choices: Settings = {}
        if self.model.encoder.positions == "none" and not self.signature.test_seq_len:
            choices["model.positions"] = "learned"
        elif self.model.encoder.positions == "none" and not self.model.conv:
            # Learned positions cannot reach past the length that was trained at.
            choices["model.conv"] = _SHORT_CONVOLUTION
        if (width := max(_NARROWEST_TUNED, 2 * self.model.encoder.size)) <= _WIDEST_TUNED:
            choices["model.width"] = width
        return {
            key: value
            for key, value in choices.items()
            if key != self.key and self.spec.flat.get(key, False) is None
        }

    def _method(self, before: Sequence[SearchMethod]) -> tuple[SearchMethod, str | None]:
        """Return the method, and why it cannot be a descent if it cannot."""
        obstacle = None
        if self.key != "rank":
            obstacle = f"only the rank can be truncated, and not {self.key}"
        elif not (isinstance(self.model, Backbone) and self.model.can_cut):
            obstacle = f"model={self.spec.model.name} cannot be truncated with these settings"
        if obstacle and self.search.method == "descent":
            raise MinrankError(f"find.method=descent cannot be used: {obstacle}. Use bracket.")
        if self.search.method:
            return self.search.method, None
        if not obstacle and "bracket" in before:
            obstacle = "the search in this out began that way"
        return "bracket" if obstacle else "descent", obstacle

    def _predict(self, task: Task) -> int | None:
        """Return the rank or the heads that the data need, if the model has enough of the other."""
        family, heads = self.model.traits.family, getattr(self.model, "heads", 1)
        affordable = task.size * max(_NARROW, self.signature.input_size) ** 2 <= _MOST_PREDICTED
        if not (
            self.search.predict and self.key in ("rank", "model.heads") and family and affordable
        ):
            return None
        if self.key == "model.heads":
            if family != "softmax":
                return None
            heads = self.search.max_rank or MOST_HEADS
        causal = getattr(self.model, "causal", False)
        with suppress(MinrankError):
            found = predict_task(
                task, mixer=family, causal=causal, most_heads=heads, baselines=False
            )
            # These models have no linear path.
            if found.head_ranks and not found.linear_path:
                if self.key == "rank":
                    return found.predicted_rank
                return len(found.head_ranks) if found.head_ranks[0] <= self.spec.rank else None
        return None

    def _sizes(self, changes: Changes) -> list[int]:
        if changes not in self._known_sizes:
            self._known_sizes[changes] = self.sizes.between(self.proven, changes)
        return self._known_sizes[changes]

    def _start(self) -> list[int]:
        sizes, at_least = self.study.sizes, self.study.at_least
        if self.guess:
            return [at_least(self.guess)]
        return [sizes[0], at_least(self.constructed or 4 * sizes[0])]


def _with_users_size(point: Settings, key: str) -> Settings:
    """The searched argument of a user's function starts from its default, which is the reference."""
    function = locate("model", point.get("model._target_"))
    if not key.startswith("model.") or point.get(key) is not None or not is_users_module(function):
        return point
    argument = arguments_of(function).get(key.removeprefix("model."))
    default = argument.default if argument and argument.default is not argument.empty else None
    return point | {key: LARGEST_REFERENCE if default is None else default}


def _require_size_key(key: str, point: Settings, spec: RunSettings, hashes: Hashes) -> None:
    known = [own for own in spec.flat if own.startswith("model.") and "._" not in own]
    # A model may take keys that it lists only when they are set.
    if key != "rank" and key not in known:
        if not key.startswith("model.") or key not in complete(point | {key: 1}, hashes).flat:
            raise MinrankError(
                f"find.key={key} is not a key of model={spec.model.name}."
                f"{did_you_mean(key, known) or ' Choose another.'}"
            )
    elif type(value := spec.flat[key]) not in (int, type(None)):
        raise MinrankError(f"find.key={key} is no whole number: it is {value}. Choose another.")


def _needs_validation_set(task: Task) -> bool:
    """Whether the held-out data are a sample that must be kept from the search's choices."""
    if task.draws_fresh and task.criterion.target is not None:
        return False
    train, held_out = task.splits
    return not task.checked_whole and train.keys() == held_out.keys()
