"""The claims of "Three Tokens Force Exponential Feature Rank in Nonnegative Kernel Attention".

We have a summary of the paper. The families, the settings and the criteria are ours.
"""

import math
from collections.abc import Iterable, Mapping, Sequence
from itertools import pairwise

from minrank.models.constructions import temperature
from minrank.render.charts import Figure
from minrank.reproduce.claims import Claims, Finding, Lab, Measurements, holds_if
from minrank.store.run import Run
from minrank.sweeps.record import Sweep
from minrank.theory.certificates import best_code, constructed_rank, counted_code
from minrank.theory.rounding import Ceiling, Floor
from minrank.theory.witness import witness_proof

CLAIMS = Claims("three_token", "Opazo, arXiv 2608.11427")


@CLAIMS.add(
    statement="One feature solves Min-IP at length 2, and a third token forces more.",
    criterion=(
        "Rank 1 solves length 2, constructed and trained. At length 3 it does not train to a "
        "solution, and the proved bound is above 1 at 12, 24 and 32 bits."
    ),
)
def length_jump(lab: Lab) -> Finding:
    sizes = (4, 12, 24, 32)
    built = lab.sweep("constructed_kernel", "seq_len=2", "rank=1", "bits=4,7").runs
    trained = lab.sweep("min_ip_lengths")
    needed = {v.settings["seq_len"]: v.smallest_solving_rank for v in trained.verdicts}
    proved = {(n, m): best_code(m, n, seed=lab.seed).proof.rank() for n in (2, 3) for m in sizes}
    error = max(_error(run) for run in built)
    return Finding(
        measured=(
            f"Length 2: the constructed rank 1 has largest error {error:.1g} on all inputs of 4 "
            f"and 7 bits. Length 3: proved rank >= {_listed(proved[3, m] for m in sizes)} at "
            f"{_listed(sizes)} bits. Trained on all inputs of 4 bits: rank {needed[2]} at length "
            f"2, and {needed[3] or 'none tried'} at length 3."
        ),
        verdict=holds_if(
            all(run.solved for run in built)
            and needed[2] == 1 != needed[3]
            and all(proved[3, m] > 1 for m in sizes[1:])
        ),
        rows=[
            {"bits": m, "rank": rank, "series": f"proved lower bound, length {n}"}
            for (n, m), rank in proved.items()
        ]
        + [{"bits": 4, "rank": r, "series": f"trained, length {n}"} for n, r in needed.items()],
        figure=Figure(title="A third token forces rank", x="bits", y="rank", series="series"),
    )


@CLAIMS.add(
    statement="Dense softmax attention solves Min-IP at a temperature that does not depend on bits.",
    criterion="With one beta, the constructed head's largest error is at most 1/4 from 4 to 128 bits.",
)
def dense_temperature(lab: Lab) -> Finding:
    runs = lab.sweep("constructed_softmax", "bits=4,8,16,32,64,128").runs
    error = max(_error(run) for run in runs)
    return Finding(
        measured=(
            f"With beta = {temperature(3):.2f} throughout, the constructed head's largest error is "
            f"{error:.3f}, on all inputs of 4 bits and on pools of 8 to 128 bits."
        ),
        verdict=holds_if(error <= 0.25),
        rows=[{"bits": run.settings["bits"], "max_error": _error(run)} for run in runs],
        figure=Figure(title="Constructed dense attention at length 3", x="bits", y="max_error"),
    )


@CLAIMS.add(
    statement="On a finite witness, ranks under a proved bound of 8 or more fail, and rank 32 is exact.",
    criterion=(
        "The bound is at least 8, no run is under its error floor, the searched head is exact, and "
        "rank 32 trains to a solution in at least 4 seeds of 5."
    ),
)
def witness_transition(lab: Lab) -> Finding:
    plain, placed = lab.sweep("witness"), lab.sweep("witness_positions")
    (verdict,), (built,) = plain.verdicts, lab.sweep("constructed_witness").runs
    lower, top = verdict.proven_lower_bound or 1, verdict.ranks[-1]
    under = [run for run in plain.runs + placed.runs if run.rank < lower]
    margin = min(_error(run) - _limit(run) for run in under)
    solved = _listed(f"{row.solved} of {row.runs} at rank {row.rank}" for row in verdict.ranks[-2:])
    return Finding(
        measured=(
            f"Proved: rank >= {lower}. Constructed: rank {built.rank}, largest error "
            f"{_error(built):.3f}. Trained: {sum(bool(run.solved) for run in under)} of "
            f"{len(under)} runs under the bound solve it, and the nearest is {margin:.2f} above "
            f"its floor; {solved}."
        ),
        verdict=holds_if(lower >= 8 and margin >= 0 and bool(built.solved) and top.solved >= 4),
        rows=[
            *_errors("trained", plain.runs),
            *_errors("trained, position-dependent", placed.runs),
            *_errors("constructed", [built]),
            *_floors(range(2, 24)),
        ],
        figure=Figure(title="The witness", x="rank", y="max_error", series="series"),
    )


@CLAIMS.add(
    statement="On held-out pools the rank needed grows with bits, while dense attention stays exact.",
    criterion=(
        "The least rank whose median of three seeds is exact on 95% of sequences rises from 4 to 8 "
        "to 12 bits, and every dense run is exact on 99.9%."
    ),
)
def pool_transition(lab: Lab) -> Finding:
    kernel, dense = lab.sweep("min_ip_pools"), lab.sweep("min_ip_dense")
    needed = _needed_on_pools(kernel)
    worst = min(_accuracy(run) for run in dense.runs)
    largest = max(run.rank for run in kernel.runs)
    ranks = _listed(f"over {largest}" if r == math.inf else r for r in needed.values())
    return Finding(
        measured=(
            f"The median kernel head reaches 95% at rank {ranks} for {_listed(needed)} bits. Dense "
            f"attention is exact on at least {worst:.2%} in each of {len(dense.runs)} runs."
        ),
        verdict=holds_if(worst >= 0.999 and _rising(list(needed.values()))),
        rows=[
            {
                "rank": run.rank,
                "seed": run.seed,
                "exact_accuracy": _accuracy(run),
                "series": f"{run.settings['model']}, {run.settings['bits']} bits",
            }
            for run in kernel.runs + dense.runs
        ],
        figure=Figure(title="Held-out pools", x="rank", y="exact_accuracy", series="series"),
    )


@CLAIMS.add(
    source="this project",
    statement="At length 3, a head with far fewer than 2^bits features solves all inputs.",
    criterion=(
        "From 4 to 32 bits the exactly checked rank lies between the proved bound and 2^bits, and "
        "as weights the head is exact at 5 and 8 bits."
    ),
)
def polynomial_head(lab: Lab) -> Finding:
    sizes = (4, 8, 12, 16, 24, 32)
    proved = {m: best_code(m, 3, seed=lab.seed).proof.rank() for m in sizes}
    constructed = {m: constructed_rank(m, 3) for m in sizes}
    built = [
        run
        for m in (5, 8)
        for run in lab.sweep(
            "constructed_polynomial", f"bits={m}", f"rank={constructed_rank(m, 3)}"
        ).runs
    ]
    trained = _needed_on_pools(lab.sweep("min_ip_pools"))
    series: dict[str, Mapping[int, float]] = {
        "proved lower bound, all inputs": proved,
        "constructed, all inputs": constructed,
        "trained, 95% of a pool": trained,
    }
    return Finding(
        measured=(
            f"At {_listed(sizes)} bits the constructed rank is {_listed(constructed.values())}, and "
            f"the proved bound {_listed(proved.values())}. As weights, the head's largest error is "
            f"{Ceiling(max(map(_error, built))):.4g}, on all inputs of 5 bits and a pool of 8."
        ),
        verdict=holds_if(
            all(run.solved for run in built)
            and all(proved[m] <= constructed[m] < 2**m for m in sizes)
        ),
        rows=[
            {"bits": m, "rank": rank, "series": name}
            for name, ranks in series.items()
            for m, rank in ranks.items()
            if rank < math.inf
        ],
        figure=Figure(title="The rank of Min-IP at length 3", x="bits", y="rank", series="series"),
    )


@CLAIMS.add(
    statement="At length 3 the rank needed grows exponentially with bits.",
    criterion=(
        "From 64 to 2048 bits, the slopes of log2(bound) are positive and within 20% of the "
        "largest."
    ),
)
def exponential_in_bits(lab: Lab) -> Finding:
    sizes = (64, 128, 256, 512, 1024, 2048)
    logs = {m: Floor(math.log2(counted_code(m, 3).proof.rank())) for m in sizes}
    slopes = [(logs[b] - logs[a]) / (b - a) for a, b in pairwise(sizes)]
    return Finding(
        measured=(
            f"log2 of the existence bound grows by {Floor(min(slopes)):.3f} to "
            f"{Ceiling(max(slopes)):.3f} for each bit, from {logs[64]:.1f} at 64 "
            f"bits to {logs[2048]:.1f} at 2048."
        ),
        verdict=holds_if(min(slopes) > 0.8 * max(slopes) > 0),
        rows=[{"bits": m, "log2_rank": value} for m, value in logs.items()],
        figure=Figure(title="Proved lower bound at length 3", x="bits", y="log2_rank"),
    )


@CLAIMS.add(
    statement="As sequences lengthen, the rank needed tends toward 2^bits.",
    criterion=(
        "At 1024 bits, log2(bound) / bits rises with each length up to 2^256, passes 3/4, and "
        "never passes 1."
    ),
)
def exponent_with_length(lab: Lab) -> Finding:
    # The claim is about a limit that is approached in log(length), so lengths are powers of 2.
    powers, bits = (2, 4, 8, 16, 32, 64, 128, 256), 1024
    exponents = [Floor(math.log2(counted_code(bits, 2**k).proof.rank()) / bits) for k in powers]
    return Finding(
        measured=(
            f"At {bits} bits, log2(bound) / bits is {_listed(f'{c:.2f}' for c in exponents)} at "
            f"lengths {_listed(f'2^{k}' for k in powers)}."
        ),
        verdict=holds_if(_rising(exponents) and 0.75 < exponents[-1] <= 1),
        rows=[{"log2_length": k, "exponent": c} for k, c in zip(powers, exponents, strict=True)],
        figure=Figure(title="Proved: rank >= 2^(exponent x bits)", x="log2_length", y="exponent"),
    )


@CLAIMS.add(
    statement="A sketch model of any depth needs q log2(s + 1) bits to answer q queries of s + 1 values.",
    criterion=(
        "No run exceeds 2^B / (s + 1)^q, which is under 1 in at least three settings, and a "
        "trained run and the construction are exact."
    ),
)
def transcript_bound(lab: Lab) -> Finding:
    sweeps = lab.sweep("transcript"), lab.sweep("transcript_deep")
    runs, (built,) = sweeps[0].runs + sweeps[1].runs, lab.sweep("constructed_sketch").runs
    starved = sum((v.ranks[0].limit or 1) < 1 for sweep in sweeps for v in sweep.verdicts)
    above = sum(_accuracy(run) > _limit(run) for run in runs)
    exact = [run for run in runs if run.solved]
    fewest = min((_sent(r) for r in exact if r.settings["bits"] == 9), default=None)
    return Finding(
        measured=(
            f"{above} of {len(runs)} runs exceed the ceiling, which is under 1 in {starved} "
            f"settings; {len(exact)} are exact. The family of 16 inputs needs 4 bits: trained "
            f"{fewest or 'none'}, constructed {_sent(built)}."
        ),
        verdict=holds_if(not above and starved >= 3 and bool(exact) and bool(built.solved)),
        rows=[
            {
                "transcript_bits": _sent(run),
                "exact_accuracy": value,
                "series": f"{how}, {run.settings['bits']} bits in a token",
            }
            for run in runs
            for how, value in (("trained", _accuracy(run)), ("proved ceiling", _limit(run)))
        ],
        figure=Figure(
            title="The transcript family", x="transcript_bits", y="exact_accuracy", series="series"
        ),
    )


def _add_escape_claim(name: str, preset: str, what: str) -> None:
    @CLAIMS.add(
        name=name,
        source="this project; the paper leaves it open",
        statement=f"With {what}, attention solves the witness under the proved bound.",
        criterion=(
            "Some run solves it with fewer features, over all heads, than the bound. "
            "Otherwise the result is inconclusive."
        ),
    )
    def escape(lab: Lab) -> Finding:
        sweep, lower = lab.sweep(preset), witness_proof(24, 3).rank()
        escaped = any(run.solved and _features(run) < lower for run in sweep.runs)
        return Finding(
            measured=f"Against a bound of {lower}: {_listed(_outcomes(sweep), '; ')}.",
            # Runs that fail prove nothing about the class.
            verdict="holds" if escaped else "inconclusive",
            rows=[
                *(row for r in sweep.runs for row in _errors(r.settings["model.features"], [r])),
                *_floors(range(1, 24)),
            ],
            figure=Figure(
                title=f"The witness, with {what}",
                x="rank",
                y="max_error",
                series="series",
                subtitle="rank counts all heads; the floor is for the theorem's class",
            ),
        )


_add_escape_claim("escape_signed", "witness_signed", "a signed kernel")
_add_escape_claim("escape_heads", "witness_heads", "two heads")
_add_escape_claim("escape_readout", "witness_mlp", "a nonlinear readout")


def _needed_on_pools(sweep: Sweep) -> dict[int, float]:
    """Return, by bits, the least rank whose median seed is exact on 95% of the pool."""
    return {
        v.settings["bits"]: min(
            (row.rank for row in v.ranks if (row.median or 0) >= 0.95), default=math.inf
        )
        for v in sweep.verdicts
    }


def _outcomes(sweep: Sweep) -> Iterable[str]:
    heads = sweep.runs[0].settings["model.heads"]
    for verdict in sweep.verdicts:
        for row in verdict.ranks:
            best = "" if row.low is None else f" (best error {row.low:.2f})"
            name = "".join(f"{value}, " for value in verdict.settings.values())
            rank = f"{heads} heads of rank {row.rank}" if heads > 1 else f"rank {row.rank}"
            yield f"{name}{rank}, solved in {row.solved} of {row.runs} seeds{best}"


def _errors(series: str, runs: Iterable[Run]) -> Measurements:
    return [
        {"rank": _features(r), "seed": r.seed, "max_error": r.metrics.get("max_error")}
        | {"series": series}
        for r in runs
    ]


def _floors(ranks: Iterable[int]) -> Measurements:
    floor = witness_proof(24, 3).error_floor
    return [{"rank": r, "max_error": Floor(floor(r)), "series": "proved floor"} for r in ranks]


def _error(run: Run) -> float:
    error = run.metrics.get("max_error")
    return math.inf if error is None else error


def _accuracy(run: Run) -> float:
    return run.metrics.get("exact_accuracy") or 0.0


def _limit(run: Run) -> float:
    assert run.bound
    limit: float = run.bound["limit"]
    return limit


def _sent(run: Run) -> int:
    return int(run.metrics.get("transcript_bits") or 0)


def _features(run: Run) -> int:
    return int(run.rank * run.settings["model.heads"])


def _rising(values: Sequence[float]) -> bool:
    return all(a < b for a, b in pairwise(values))


def _listed(values: Iterable[object], between: str = ", ") -> str:
    return between.join(map(str, values))
