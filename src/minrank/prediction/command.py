"""minrank predict [key=value ...]

Estimate the number of heads and the rank of each from a task's X and Y alone. Biases, a causal mask
and a linear path from X to Y are fitted too. When no supported model fits the data, the answer is
that there is no rank, with exit code 0.

examples:
  minrank predict task=teacher task.true_rank=7 task.spectrum=decay
  minrank predict task=teacher 'task.true_rank=[2,3,6]' task.causal=true
  minrank predict task=file task.path=data.npz
  minrank predict task=file task.path=data.csv 'task.target_columns=out*'

keys:
  mixer=auto            the family to fit: auto, softmax, linear_qk or fixed_operator
  causal=null           true or false; null lets the data decide
  value=null            V of a single head, if known: identity, or a file with an array V
  method=gauss_newton   or closed_form, or the paper's numerical_rank, energy_rank or rank_99
  seq_len=null          sequence length; null takes the task's
  out=null              folder for summary.json and report.html
"""

from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path

from minrank.config.arguments import Flags, read_keys, split_keys
from minrank.config.compose import compose_points
from minrank.errors import MinrankError
from minrank.prediction import Estimator, FamilyChoice
from minrank.render import vega
from minrank.store.out import OutFolder, nearby


@dataclass(frozen=True, kw_only=True)
class PredictKeys:
    mixer: FamilyChoice = "auto"
    causal: bool | None = None
    value: str | None = None
    method: Estimator = "gauss_newton"
    out: str | None = None


def main(arguments: Sequence[str]) -> int:
    flags = Flags("predict", __doc__, groups=["task"], top_level=False).read(arguments)
    for_task, own = split_keys(flags.arguments, "task", "seq_len=", "bits=", "experiment=")
    keys = read_keys(own, PredictKeys)
    points = compose_points(for_task, True, flags.config_dir)
    if len(points) > 1:
        raise MinrankError("predict takes one task, not a sweep. Give each key a single value.")
    vega.prefetch()
    from minrank.launch.plan import plan_task
    from minrank.prediction.api import predict_task, read_value
    from minrank.prediction.results import PredictionResults, describe_prediction
    from minrank.tasks.file import FileTask

    task, settings = plan_task(points[0])
    if isinstance(task, FileTask) and task.file_notes:
        print(*task.file_notes, end="\n\n")
    found = predict_task(
        task,
        mixer=keys.mixer,
        causal=keys.causal,
        value=read_value(keys.value, task.signature.input_size) if keys.value else None,
        method=keys.method,
    )
    print(describe_prediction(asdict(found)))
    folder = OutFolder.create(Path(keys.out) if keys.out else None, "predict", "prediction")
    asked = {k: v for k, v in asdict(keys).items() if v is not None and k != "out"}
    results = PredictionResults(folder)
    results.store(asdict(found), settings | asked)
    print(f"\n{results.next_step()}\n\nReport: {nearby(folder.report)}")
    return 0
