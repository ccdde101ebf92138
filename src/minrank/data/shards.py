"""Finds the files of a table or a corpus that is in pieces: a folder or a pattern, as on Hugging Face."""

import glob
import hashlib
import re
from collections.abc import Iterator
from functools import cache
from pathlib import Path

from minrank.errors import MinrankError

# Plain .json comes last, since beside other tables it describes them.
_KINDS = (("parquet", "pq"), ("csv", "tsv"), ("jsonl", "ndjson"), ("json",))
_TEXT_KINDS = (
    ("bin",),
    ("parquet", "pq"),
    ("jsonl", "ndjson"),
    ("txt", "text", "raw", "tokens", "md", "rst"),
    ("json",),
)
_ABOUT = re.compile(r"(readme|licen[cs]e|copying|notice)(\..*)?", re.IGNORECASE)
_METADATA = re.compile(r"[._].*|dataset_(infos?|dict)\.json|state\.json|__MACOSX")
_LARGE_FILE = 2**24
_SPLITS = {"train": "train(ing)?", "validation": "val(id(ation)?)?|dev", "test": "test(ing)?"}


def shards_of(path: Path) -> list[Path]:
    """Return them in order. A single file has none, and nor has a folder of .npy files."""
    if path.is_dir():
        return [] if any(path.glob("[!.]*.[nN][pP][yY]")) else _in_folder(path)
    if path.exists() or not re.search(r"[*?[]", str(path)):
        return []
    root = _root(path)
    found = glob.glob(str(path.relative_to(root)), root_dir=root, recursive=True)  # noqa: PTH207
    if not (files := [root / name for name in found if (root / name).is_file()]):
        raise MinrankError(f"No file matches {path}. Check the pattern.")
    return sorted(files, key=_natural)


def text_shards_of(path: Path) -> list[Path]:
    """A folder's corpus is its files of one kind: token ids, or else records, or else plain text."""
    if not path.is_dir():
        return shards_of(path)
    if not any(by_kind := texts_by_kind(path)):
        raise MinrankError(
            f"{path} is a directory with no .txt, .md, .jsonl, .parquet or .bin files. Choose "
            f"others with a pattern, such as '{path / '**' / '*.py'}'."
        )
    return next(own for own in by_kind if own)


def texts_by_kind(folder: Path) -> list[list[Path]]:
    files = sorted(_files_under(folder), key=_natural)
    files = [file for file in files if not _ABOUT.fullmatch(file.name) and file.stat().st_size]
    return [[file for file in files if _ending(file) in endings] for endings in _TEXT_KINDS]


def shard_name(path: Path, shard: Path) -> str:
    return shard.relative_to(_root(path)).as_posix()


def shard_splits(path: Path, shards: list[Path]) -> list[str] | None:
    """Return each shard's split, if their names or their folders' names tell of several.

    >>> shard_splits(Path("d"), [Path("d/train-00000-of-00001.parquet"), Path("d/dev/0.csv")])
    ['train', 'validation']
    """
    splits = [_split_named(shard_name(path, shard)) for shard in shards]
    if len(set(splits)) == 1:
        return None
    if None in splits:
        raise MinrankError(
            f"In {path}, some files are named for train, validation or test, and "
            f"{shard_name(path, shards[splits.index(None)])} is not. Rename or move it."
        )
    return [split for split in splits if split]


def _split_named(name: str) -> str | None:
    """The last such word counts, so that a file's own name comes before its folder's."""
    for word in reversed(re.findall("[a-z]+", name.lower())):
        for split, pattern in _SPLITS.items():
            if re.fullmatch(pattern, word):
                return split
    return None


def _root(path: Path) -> Path:
    """Return the folder itself, or the one in which a pattern starts."""
    return next(own for own in (path, *path.parents) if own.is_dir() or own == own.parent)


def _in_folder(folder: Path) -> list[Path]:
    files = sorted(_files_under(folder), key=_natural)
    by_kind = [[file for file in files if _ending(file) in endings] for endings in _KINDS]
    found = [own for own in by_kind[:-1] if own] or by_kind[-1:]
    if len(found) > 1:
        first, second = (shard_name(folder, own[0]) for own in found[:2])
        raise MinrankError(
            f"{folder} has tables of two kinds, such as {first} and {second}. Choose with a "
            f"pattern, such as '{folder / '**' / '*'}.{_ending(found[0][0])}'."
        )
    return found[0]


def _files_under(folder: Path) -> Iterator[Path]:
    """minrank's own results may be kept beside the data."""
    for entry in folder.iterdir():
        if _METADATA.fullmatch(entry.name):
            continue
        if not entry.is_dir():
            yield entry
        elif not entry.is_symlink() and not (entry / "minrank.json").exists():
            yield from _files_under(entry)


def _ending(file: Path) -> str:
    return file.name.lower().removesuffix(".gz").rpartition(".")[2]


def _natural(file: Path) -> list[str | int]:
    """Puts part-2 before part-10."""
    pieces = re.split(r"(\d+)", file.as_posix())
    return [int(piece) if place % 2 else piece for place, piece in enumerate(pieces)]


def content_hash(path: Path) -> str:
    """A search asks before each of its runs, so a large file is read once while it stays untouched."""
    stat = path.stat()
    if stat.st_size < _LARGE_FILE:
        return _sha256(path)
    return _remembered(path, stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns)


@cache
def _remembered(path: Path, *state: int) -> str:
    return _sha256(path)


def _sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
