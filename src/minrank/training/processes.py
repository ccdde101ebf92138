"""The processes of a run over several devices. For any other run, there is one, and it is this one.

Each holds the whole run, draws the same batches, and trains on its own rows of them. Lightning's DDP
averages the gradients. Only the first process writes files.
"""

import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from datetime import timedelta
from itertools import islice, pairwise, starmap
from operator import itemgetter
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import psutil
import torch
from lightning.pytorch.strategies import DDPStrategy
from torch import Tensor, distributed, nn

from minrank.errors import MinrankError
from minrank.signature import Split

Item = TypeVar("Item")
# For a process that lives and does not answer. One that dies is noticed at once, by its launcher.
_PATIENCE = timedelta(minutes=30)


@dataclass(frozen=True)
class Seat:
    """The place of one process among those of its run."""

    devices: tuple[torch.device, ...] = ()
    """Those of its node."""
    local_rank: int = 0
    node: int = 0
    nodes: int = 1


_seat = Seat()
_messages: Any = None
"""A process group for small values, which never waits for a GPU."""


def join(seat: Seat, meeting: Path) -> None:
    """Wait for the run's other processes. They find each other through a file, and not a port."""
    global _seat, _messages
    _seat, device = seat, seat.devices[seat.local_rank]
    os.environ.update(LOCAL_RANK=str(seat.local_rank), NODE_RANK=str(seat.node))
    if seat.nodes == 1:
        os.environ.update(GLOO_SOCKET_IFNAME=_loopback(), NCCL_SOCKET_IFNAME=_loopback())
    distributed.init_process_group(
        "nccl" if device.type == "cuda" else "gloo",
        store=distributed.FileStore(str(meeting), count()),
        rank=rank(),
        world_size=count(),
        timeout=_PATIENCE,
    )
    _messages = distributed.new_group(backend="gloo", timeout=_PATIENCE)


def leave() -> None:
    """Wait until the first process has written all."""
    distributed.barrier(_messages)
    distributed.destroy_process_group()


def _loopback() -> str:
    interfaces = psutil.net_if_addrs().items()
    return next(name for name, own in interfaces if any(a.address == "127.0.0.1" for a in own))


def count() -> int:
    return max(1, _seat.nodes * len(_seat.devices))


def rank() -> int:
    return _seat.node * len(_seat.devices) + _seat.local_rank


def is_first() -> bool:
    return rank() == 0


class _Joined(DDPStrategy):
    def __init__(self, finds_unused: bool) -> None:
        super().__init__(find_unused_parameters=finds_unused)
        self.finds_unused = finds_unused

    def configure_ddp(self) -> None:
        """torch warns from C++ if it finds no unused weight. So DDP, and nothing else, sees one."""
        model: Any = self.model
        model.unused_by_design = nn.Parameter(
            torch.zeros(1, device=self.root_device), requires_grad=self.finds_unused
        )
        super().configure_ddp()
        del model.unused_by_design

    @property
    def launcher(self) -> None:
        """Lightning's would run the whole command again in each process."""


def trainer_options(strategy: str) -> dict[str, Any]:
    """Return what makes a Trainer span the processes."""
    if count() == 1:
        return {}
    indices = [device.index for device in _seat.devices if device.type == "cuda"]
    return {
        # A model that trains on one device may leave weights unused, as a control does.
        "strategy": _Joined(finds_unused=not strategy.endswith("_false")),
        "devices": indices or len(_seat.devices),
        "num_nodes": _seat.nodes,
        "use_distributed_sampler": False,
    }


def gather(value: Item) -> list[Item]:
    """Return every process's value, in their order."""
    values = [value] * count()
    if count() > 1:
        distributed.all_gather_object(values, value, _messages)
    return values


def total(*values: float) -> list[float]:
    """Return the sum of each value over the processes."""
    if count() == 1:
        return list(values)
    sums = torch.tensor(values, dtype=torch.float64)
    distributed.all_reduce(sums, group=_messages)
    return sums.tolist()


def copy_the_first(model: nn.Module) -> None:
    """Give all the state that will be saved. A batch norm's statistics differ between processes."""
    if count() > 1:
        for tensor in (*model.parameters(), *model.buffers()):
            if tensor.is_contiguous():
                distributed.broadcast(tensor.detach(), 0)


def own_turns(items: Iterable[Item]) -> Iterator[Item]:
    return islice(items, rank(), None, count())


def in_turn(own: list[Item]) -> list[Item]:
    """Return what the processes made of their `own_turns`, in the order of the items."""
    lists = gather(own)
    return [lists[i % count()][i // count()] for i in range(sum(map(len, lists)))]


def divided(batch: Any, parts: int) -> list[Any]:
    """Return each process's rows of a batch. If it has too few, as a last one may, each gets all.

    >>> divided({"x": torch.arange(5), "scale": 2}, 2)
    [{'x': tensor([0, 1]), 'scale': 2}, {'x': tensor([2, 3, 4]), 'scale': 2}]
    """
    if parts == 1:
        return [batch]
    sizes: set[int] = set()
    _each_array(batch, lambda array: sizes.add(len(array)))
    if len(sizes) != 1:
        raise indivisible(f"its arrays have {' and '.join(map(str, sorted(sizes))) or 'no'} rows")
    (size,) = sizes
    ends = [size * part // parts for part in range(parts + 1)]
    places = starmap(slice, pairwise(ends)) if size >= parts else [slice(None)] * parts
    return [_each_array(batch, itemgetter(place)) for place in places]


def _each_array(value: Any, change: Callable[[Any], Any]) -> Any:
    if isinstance(value, Tensor | np.ndarray):
        return change(value) if value.ndim else value
    if isinstance(value, Mapping):
        return {key: _each_array(item, change) for key, item in value.items()}
    if isinstance(value, list | tuple):
        if value and all(isinstance(item, str | int | float) for item in value):
            return change(value)
        items = [_each_array(item, change) for item in value]
        return getattr(value, "_make", type(value))(items)
    if value is None or isinstance(value, str | int | float):
        return value
    raise indivisible(f"it holds a {type(value).__name__}")


def indivisible(cause: str) -> MinrankError:
    return MinrankError(
        f"A batch cannot be divided over several devices: {cause}. Give tensors that all have the "
        "examples on their first axis, or use trainer.devices=1."
    )


def on_the_whole_batch(objective: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """For an objective that is no mean over rows, and so must see the predictions of all processes."""

    def whole(prediction: Tensor, batch: Split, *rest: Any, **named: Any) -> Tensor:
        on_cpu = {name: array.cpu().clone() for name, array in batch.items()}
        predictions, batches = zip(*gather((prediction.detach().cpu(), on_cpu)), strict=True)
        parts = [part.to(prediction.device) for part in predictions]
        parts[rank()] = own = prediction.clone()
        # These gradients must add up, and DDP takes their mean.
        if own.requires_grad:
            own.register_hook(lambda gradient: count() * gradient)
        joined = {name: torch.cat([b[name] for b in batches]).to(own.device) for name in batch}
        return objective(torch.cat(parts), joined, *rest, **named)

    return whole
