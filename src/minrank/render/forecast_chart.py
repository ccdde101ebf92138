"""A few of a model's forecasts, over what came to pass."""

from contextlib import suppress
from pathlib import Path

import altair as alt

from minrank.render.charts import colours, finish, is_finite
from minrank.render.view import Spec
from minrank.store.files import DamagedFile
from minrank.store.run import RunFolder, Scores

_SHORTEST_PAST, _HORIZONS_OF_PAST = 16, 2


def forecast_chart(checkpoint: Path) -> Spec:
    """The windows lie side by side, each with the end of its past."""
    stored: Scores = {}
    with suppress(DamagedFile):  # It is among the folder's damage already.
        stored = RunFolder(checkpoint.parent).read_scores()
    windows = (stored.get(f"test_{name}", ()) for name in ("past", "truth", "forecast"))
    points, start = [], 0
    for number, (past, truth, forecast) in enumerate(zip(*windows, strict=False), start=1):
        past = past[-max(_SHORTEST_PAST, _HORIZONS_OF_PAST * len(truth)) :]
        lines = {"truth": (0, [*past, *truth]), "forecast": (len(past) - 1, [past[-1], *forecast])}
        points += [
            {"x": start + step, "window": number, "step": step - len(past) + 1}
            | {"name": name, "value": float(value)}
            for name, (first, values) in lines.items()
            for step, value in enumerate(values, start=first)
            if is_finite(value)
        ]
        start += round(1.15 * (len(past) + len(truth)))
    base = alt.Chart(alt.NamedData("points")).encode(
        x=alt.X("x:Q", title="steps, in windows spread over the test set").axis(
            labels=False, ticks=False, grid=False
        ),
        y=alt.Y("value:Q", title="first target column").scale(zero=False),
        color=colours("name", ["truth", "forecast"]),
        detail="window:N",
        tooltip=["name:N", "window:N", "step:Q", alt.Tooltip("value:Q", format=".4~g")],
    )
    return finish(
        [base.mark_line(strokeWidth=1.5)], "Forecasts", "of the verdict's checkpoint", points
    )
