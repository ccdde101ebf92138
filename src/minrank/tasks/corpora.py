"""Texts that need no download."""

import ast
import sysconfig
import tokenize
from collections.abc import Iterator
from pathlib import Path
from typing import Literal

import numpy as np

from minrank.errors import MinrankError

CorpusName = Literal["python_docs", "python_source", "markov_2", "markov_4", "markov_8"]
SIZE = 400_000
"""The bytes in each corpus."""
_LETTERS = 16
_DOCUMENTED = (ast.Module, ast.ClassDef, ast.FunctionDef, ast.AsyncFunctionDef)
_SOURCE_PER_MODULE = 8000


def read_corpus(name: CorpusName, seed: int) -> bytes:
    if name.startswith("markov_"):
        return markov_text(int(name.removeprefix("markov_")), SIZE, seed)
    text = bytearray()
    for source in _standard_library():
        part = _docstrings(source) if name == "python_docs" else source[:_SOURCE_PER_MODULE]
        text += f"{part}\n".encode(errors="replace")
        if len(text) >= SIZE:
            return bytes(text[:SIZE])
    raise MinrankError(
        f"task.corpus={name} needs the standard library's .py files, and this Python has too few. "
        "Use task.path=FILE."
    )


def markov_text(choices: int, size: int, seed: int) -> bytes:
    """Return letters whose entropy is exactly ln(choices) nats each.

    Each pair of letters has its own `choices` equally likely successors. They come from a shuffled
    Latin square, so all pairs are equally common and one letter alone says nothing of the next.
    """
    rng = np.random.default_rng([seed, choices])
    successors = np.empty((_LETTERS, _LETTERS, choices), dtype=int)
    for last in range(_LETTERS):
        places = rng.permutation(_LETTERS)[:, None] + np.arange(choices)
        successors[:, last] = rng.permutation(_LETTERS)[places % _LETTERS]
    table, letters = successors.tolist(), rng.integers(_LETTERS, size=2).tolist()
    for pick in rng.integers(choices, size=size - 2).tolist():
        letters.append(table[letters[-2]][letters[-1]][pick])
    return bytes(ord("a") + letter for letter in letters)


def _standard_library() -> Iterator[str]:
    for path in sorted(Path(sysconfig.get_path("stdlib")).glob("[a-z]*.py")):
        with tokenize.open(path) as file:
            yield file.read()


def _docstrings(source: str) -> str:
    nodes = (node for node in ast.walk(ast.parse(source)) if isinstance(node, _DOCUMENTED))
    return "\n\n".join(filter(None, map(ast.get_docstring, nodes)))
