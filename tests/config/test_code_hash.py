"""Which edits of a user's files change the hash of their code, and which do not."""

import importlib
import sys
from pathlib import Path
from textwrap import dedent

import pytest

import minrank
from minrank.config.own_code import code_of, source_files

MAIN = '''
"""A module."""
import dataclasses, enum, functools, logging, os, typing
from pathlib import Path

import numpy as np
import torch
from torch.nn.functional import relu as activation

import minrank
from kit import deep, shapes
from kit.shapes import RNG, widen

SCALE = 2.0
RANKS = [1, 2]
CONFIG = {"depth": 3, "grid": [4, 5]}
TABLE = torch.arange(6.0)
STEPS = {"first": lambda x: x + 11, "second": functools.partial(widen, by=12)}
LAYER = torch.nn.LeakyReLU(0.13)
DEVICE = "cpu"
CORES = int(os.environ.get("CORES", 1))
DATA = Path(__file__).parent / "data.npz"
NAMES = {"a", "b", "c"}
LOG = logging.getLogger(__name__)
CACHE, CALLS = {}, []
count = 0


@dataclasses.dataclass
class Options:
    gain: float = 14.0
    sizes: list = dataclasses.field(default_factory=lambda: [15])
    seeds: int = 16


class Pair(typing.NamedTuple):
    left: int = 17


class Mode(enum.Enum):
    FAST = 18


class Meter:
    def __init__(self, unit):
        self.unit, self.total = unit, 0

    def add_one(self):
        self.total += self.twice

    @functools.cached_property
    def twice(self):
        return 2 * self.unit


class Shifted:
    def __init__(self, function):
        functools.update_wrapper(self, function)

    def __call__(self):
        return self.__wrapped__() + 38


@Shifted
def zero():
    return 0


class Constants:
    used = 19
    unused = 20


OPTIONS, METER = Options(gain=21.0), Meter(22)


def times(factor):
    def decorate(function):
        @functools.wraps(function)
        def wrapper(x):
            return factor * function(x)

        return wrapper

    return decorate


@times(23)
@functools.lru_cache
def helper(x):
    global count
    count += 1
    CACHE[x] = x
    return x - 24 if x < 0 else helper(-1)


def unused():
    return 25


class Base(minrank.Task):
    lr = 0.26
    seen = []

    @property
    def offset(self):
        return 27


class Mine(Base):
    """A task."""

    def __init__(self, features: int = 28):
        super().__init__()

    @torch.no_grad()
    def generate(self):
        """Its data."""
        from late import extra

        CALLS.append(1)  # A comment.
        self.seen.append(RNG.random())
        METER.add_one()
        LOG.debug("%s", (len(CACHE), DEVICE, DATA, NAMES, CORES, Pair(), Mode.FAST, Options()))
        x = activation(TABLE * SCALE) + CONFIG["depth"] + OPTIONS.gain + Constants.used
        return [LAYER(x), helper(1), STEPS, deep.down(), shapes.WIDTH, extra(), zero(), np.pi]


if __name__ == "__main__":
    minrank.sweep(task=Mine, rank=RANKS, seed=[29])
'''
FILES = {
    "mine.py": MAIN,
    "late.py": "def extra():\n    return 30\n\ndef spare():\n    return 31\n",
    "kit/__init__.py": "",
    "kit/deep.py": "from .shapes import widen\n\ndef down():\n    return widen(32)\n",
    "kit/shapes.py": dedent("""
        import numpy as np
        WIDTH, HEIGHT = 33, 34
        RNG = np.random.default_rng(35)
        def widen(x, by=36):
            return x * by + 37
    """),
}
SETTINGS = {"task._target_": "mine.Mine"}


def forget():
    for name in [name for name in sys.modules if name.split(".")[0] in ("mine", "late", "kit")]:
        del sys.modules[name]


@pytest.fixture
def hashed(monkeypatch):
    """Write the files with one edit, import them afresh, and return their hash."""
    monkeypatch.setattr(sys, "dont_write_bytecode", True)

    def write(old="", new="", folder="project"):
        assert not old or sum(text.count(old) for text in FILES.values()) == 1
        for name, text in FILES.items():
            Path(folder, name).parent.mkdir(exist_ok=True)
            Path(folder, name).write_text(text.replace(old, new))
        forget()
        monkeypatch.syspath_prepend(Path(folder).absolute())
        importlib.import_module("mine")
        return code_of(SETTINGS, "task")

    yield write
    forget()


CHANGES = [
    *((f"{number}", f"{number}1") for number in (11, 12, 13, 14, 15, 17, 18, 19, 21, 22, 23, 24)),
    *((f"{number}", f"{number}1") for number in (26, 27, 28, 30, 32, 33, 35, 36, 37, 38)),
    ("SCALE = 2.0", "SCALE = 3.0"),
    ('"depth": 3', '"depth": 4'),
    ("arange(6.0)", "arange(6.0) + 1"),
    ("import relu", "import gelu"),
    ("TABLE * SCALE", "TABLE / SCALE"),
    ('"data.npz"', '"other.npz"'),
    ("count = 0", "count = 5"),
    ("RANKS = [1, 2]", "SCALE += 1"),
    ("class Mine(Base)", "class Mine(minrank.Task)"),
]
NO_CHANGES = [
    ("# A comment.", "# Another,\n\n        # on more lines."),
    ('"""A task."""', ""),
    ('"""Its data."""', '"""More."""'),
    ('"""A module."""', ""),
    ("TABLE * SCALE", "(\n TABLE*SCALE\n)"),
    ("RANKS = [1, 2]", "RANKS = [1, 2, 4]"),
    ("[4, 5]", "[4, 5, 6]"),
    ('DEVICE = "cpu"', 'DEVICE = "cuda:0"'),
    *((f"{number}", f"{number}1") for number in (20, 25, 29, 31, 34)),
]


@pytest.mark.quick
@pytest.mark.parametrize(("old", "new"), CHANGES)
def test_an_edit_of_what_the_class_reaches_changes_the_hash(hashed, old, new):
    assert hashed(old, new) != hashed()


@pytest.mark.quick
@pytest.mark.parametrize(("old", "new"), NO_CHANGES)
def test_other_edits_leave_it(hashed, old, new):
    assert hashed(old, new) == hashed()


def test_neither_running_the_code_nor_moving_it_changes_it(hashed):
    before = hashed()
    sys.modules["mine"].Mine().generate()
    assert code_of(SETTINGS, "task") == before == hashed(folder="elsewhere")


def test_a_value_that_the_program_sets_counts(hashed):
    before = hashed()
    sys.modules["mine"].CONFIG["depth"] = 9
    assert code_of(SETTINGS, "task") != before


def test_a_computed_value_counts_apart_from_the_source(hashed, monkeypatch):
    before = hashed().split("-")
    monkeypatch.setenv("CORES", "64")
    after = hashed().split("-")
    assert before[0] == after[0] and before[1] != after[1]


def test_the_hash_and_the_copy_are_of_the_code_that_is_running(hashed):
    before = hashed()
    Path("project/mine.py").write_text("# Half edited.\nclass Mine(")
    assert code_of(SETTINGS, "task") == before
    assert source_files(SETTINGS | {"task._code_": before}).items() >= FILES.items()


def test_a_file_that_was_edited_before_it_was_first_seen_is_refused(hashed):
    hashed()
    importlib.reload(sys.modules["mine"])
    Path("project/mine.py").write_text(MAIN.replace("TABLE * SCALE", "TABLE + SCALE"))
    with pytest.raises(minrank.MinrankError, match=r"mine\.py has been edited since"):
        code_of(SETTINGS, "task")


def test_code_with_no_source_is_told_apart(monkeypatch):
    def typed(body, scale=1):
        monkeypatch.setitem(sys.modules, "typed", module := type(sys)("typed"))
        exec(f"SCALE = {scale}\ndef f(x):\n    {body}", vars(module))
        return code_of({"task._target_": "typed.f"}, "task")

    assert typed("return x * SCALE") == typed("return x * SCALE  # The same.")
    assert (
        len({typed("return x * SCALE"), typed("return x + SCALE"), typed("return x * SCALE", 2)})
        == 3
    )


def test_frameworks_have_no_hash():
    callbacks = [{"_target_": "lightning.pytorch.callbacks.Timer"}]
    assert code_of({"trainer.callbacks": callbacks}, "trainer") is None
    assert code_of({"optimizer._target_": "torch.optim.Adam"}, "optimizer") is None
