"""State tracking: the running product of a group's elements."""

import itertools
import re
from typing import Any

import numpy as np

from minrank.errors import MinrankError
from minrank.tasks.generated import GeneratedTask, Ids

_GROUPS = {"Z": range(2, 1001), "S": range(2, 7), "A": range(3, 7)}


class _RunningProduct(GeneratedTask):
    gradient_clip = 1.0
    table: Ids

    def draw_sequences(self, rng: np.random.Generator, size: int, length: int) -> tuple[Ids, Ids]:
        x = rng.integers(len(self.table), size=(size, length))
        return x, self.running_products(x)

    def running_products(self, x: Ids) -> Ids:
        y = x.copy()
        for place in range(1, x.shape[1]):
            y[:, place] = self.table[y[:, place - 1], x[:, place]]
        return y


class Group(_RunningProduct):
    """Each token is a uniform element of a group, and each label is the product so far.

    In S3, token 1 swaps the last two of three things and token 2 the first two. So `1 2 2 1` has the
    labels `1 3 1 0`: token 3 is a rotation, and 0 leaves all in place.

    >>> Group().running_products(np.array([[1, 2, 2, 1]])).tolist()
    [[1, 3, 1, 0]]

    Args:
        group: Zn, the sums modulo n; Sn, the permutations of n things; or An, the even ones.

    `GeneratedTask` explains the other arguments.
    """

    def __init__(self, *, group: str = "S3", **options: Any) -> None:
        super().__init__(**options)
        self.table = multiplication_table(group)
        self.token_count = len(self.table)


class Parity(_RunningProduct):
    """The group of two: each label says whether the ones so far are odd in number.

    >>> Parity().running_products(np.array([[1, 0, 1, 1]])).tolist()
    [[1, 1, 0, 1]]

    `GeneratedTask` explains the arguments.
    """

    table, token_count = np.array([[0, 1], [1, 0]]), 2


def multiplication_table(group: str) -> Ids:
    """Return a table whose entry [a, b] is a followed by b. Permutations are in dictionary order."""
    named = re.fullmatch(r"([ZSA])_?([0-9]{1,4})", group.upper())
    if not named or int(named[2]) not in _GROUPS[named[1]]:
        known = ", ".join(
            f"{kind}{sizes[0]} to {kind}{sizes[-1]}" for kind, sizes in _GROUPS.items()
        )
        raise MinrankError(f"task.group={group} is not among the groups. Choose from {known}.")
    kind, n = named[1], int(named[2])
    if kind == "Z":
        return np.add.outer(np.arange(n), np.arange(n)) % n
    elements = np.array([p for p in itertools.permutations(range(n)) if kind == "S" or _is_even(p)])
    digits = n ** np.arange(n)[::-1]
    # Entry [b, a] sends i to b[a[i]].
    products = elements[:, elements]
    return np.searchsorted(elements @ digits, products @ digits).T


def _is_even(permutation: tuple[int, ...]) -> bool:
    return sum(a > b for a, b in itertools.combinations(permutation, 2)) % 2 == 0
