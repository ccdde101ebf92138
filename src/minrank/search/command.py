"""minrank find [-m] [key=value ...]

Search for the smallest rank that solves the task, or the smallest of another size. It starts from
what is proved and predicted. With -m it answers for each combination of the listed values.

examples:
  minrank find model=softmax task=teacher task.true_rank=7
  minrank find model=block task=file task.path=digits.csv
  minrank find -m model=kernel task=min_ip bits=4,6,8
  minrank find task.heads=3 rank=4 find.key=model.heads

search keys:
  find.key=rank             or any whole-number key of the model, such as model.heads
  find.method=null          descent truncates a trained model, and bracket trains each size from
                            scratch; null is descent where the model can be truncated
  find.max_rank=null        the largest size to try; null is the model's full rank, or else 256
  find.max_runs=120         the budget for each answer
  find.max_minutes=null     start no new round after this long
  find.seeds=null           runs at each size; null is 2, or 4 where the task has no target
  find.predict=true         start from `minrank predict`, where it suits the model
  find.predicted_rank=null  start from your own prediction

It takes the flags and the keys of `minrank train`, except the one that it searches.
"""

from collections.abc import Sequence

from minrank.config.application import Application
from minrank.config.arguments import read_keys, split_keys
from minrank.errors import MinrankError
from minrank.limits import importing_libraries
from minrank.render import vega
from minrank.search.keys import SearchKeys
from minrank.tracking.publisher import head_start


def main(arguments: Sequence[str]) -> int:
    application = Application("find", __doc__, arguments)
    own, others = split_keys(application.arguments, "find.")
    search = read_keys(own, SearchKeys, "find")
    if any(argument.lstrip("+").startswith(f"{search.key}=") for argument in others):
        raise MinrankError(
            f"find chooses {search.key} itself. Remove it, or set find.max_rank or find.predicted_rank."
        )
    # An experiment's grid of ranks and seeds gives way to the search.
    searched = ["rank=1"] if search.key == "rank" else []
    application.arguments = ["seed=0", *others, *searched]
    if application.only_shows:
        return application.show()
    with application.composed() as points, head_start(points, "search"):
        application.require_one_grid("find")
        vega.prefetch()
        with importing_libraries():
            from minrank.search.api import run_search

        return 0 if run_search(points, search, print, application).succeeded else 1
