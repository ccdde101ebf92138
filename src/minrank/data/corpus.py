"""Turns a corpus into token ids once, in a file that every run maps.

The text is tokenised in *pieces* of a few hundred characters, whose lengths are kept. So a place in
the text can be found among the tokens, and every tokenizer can be tested on the same text.
"""

import hashlib
import io
import json
import os
import shutil
import sys
from array import array
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain, islice
from pathlib import Path
from typing import IO, Any

import numpy as np
from filelock import FileLock
from numpy.typing import NDArray
from platformdirs import user_cache_path
from tqdm import tqdm

from minrank.data.files import reading
from minrank.data.shards import content_hash
from minrank.data.textfile import ParquetText, TextFile, in_pieces, refuse_unused_field
from minrank.data.tokenizer import Tokenizer
from minrank.errors import MinrankError

START = 400_000
"""The bytes at the start of a text that are kept as text."""
PIECE = 512
CHARACTERS_PER_TOKEN = 4
"""What a token counts as where there is no text."""

_LAYOUT = 1  # Part of a cache entry's name. Raise it when the contents change.
_PIECES_AT_ONCE, _MOST_THREADS, _TOKENS_AT_ONCE = 512, 16, 2**22
_MOST_UNCACHED_BYTES, _SLOW_TO_CHECK = 2**20, 10**8
_MOST_BPE_CHARACTERS = 2**24
# No text that has been read has one, and it is white space, as the line break that it stands for.
_END_OF_RECORD = "\r"
_HIGH_HALF = 3
_LLM_C_MAGIC, _LLM_C_HEADER = (20240520).to_bytes(4, "little"), 1024

Lengths = NDArray[np.uint16]
"""A row for each piece: its characters, its bytes and its tokens."""


@dataclass(frozen=True)
class Mapped:
    """Token ids in a file. It is mapped for each read, so pages that were read take no memory."""

    path: Path
    dtype: str

    def __len__(self) -> int:
        return self.path.stat().st_size // np.dtype(self.dtype).itemsize

    def __getitem__(self, index: Any) -> NDArray[Any]:
        return np.array(np.memmap(self.path, self.dtype, "r")[index])


@dataclass(frozen=True)
class Corpus:
    ids: Mapped | NDArray[Any]
    lengths: Lengths
    vocab_size: int
    tokenizer: Tokenizer | None
    start: bytes = b""
    """Empty if the files held token ids."""
    notes: Sequence[str] = ()
    revisions: Sequence[str] = ()

    @property
    def characters(self) -> int:
        return int(self.lengths[:, 0].sum())

    def edges(self, block: int) -> NDArray[np.int64]:
        """Return the token at which each block of so many characters starts, and then the end."""
        firsts = np.searchsorted(self._before(0), np.arange(0, self.characters, block))
        return np.append(self._before(2)[firsts], len(self.ids))

    def tokens_per_byte(self, places: NDArray[np.int64]) -> float | None:
        """`places` has a row for each stretch of tokens."""
        if self.start:
            ends = np.interp(places[:, [0, -1]] + [0, 1], self._before(2), self._before(1))
            return float(places.size / np.diff(ends).sum())
        if self.tokenizer is None:
            return None
        text = self.tokenizer.decode(self.ids[places].ravel().tolist())
        return places.size / len(text.replace(_end_token(self.tokenizer), "").encode() or b" ")

    def _before(self, column: int) -> NDArray[np.int64]:
        return np.append(0, self.lengths[:, column].cumsum(dtype=np.int64))


@dataclass(frozen=True)
class Bpe:
    """A tokenizer that is yet to be trained."""

    vocab_size: int
    hidden: Callable[[int], tuple[int, set[int]]]
    """From a text's characters to those in a block, and the blocks that it must not see."""
    hidden_by: str
    """All that `hidden` depends on."""


def is_token_ids(files: Sequence[Path]) -> bool:
    kinds = {file.suffix.lower() == ".bin" for file in files}
    if len(kinds) > 1:
        raise MinrankError(f"{files[0].parent} has both .bin files and texts. Choose one kind.")
    return kinds == {True}


def read_text(
    files: Sequence[Path], tokenizer: Tokenizer | Bpe, encoding: str | None, field: str | None
) -> Corpus:
    """Return the files as one text, with the tokenizer's `eos_token` after each record."""
    tokenise = partial(_tokenise, files, tokenizer, encoding, field)
    with reading(files[0]):
        is_small = sum(file.stat().st_size for file in files) <= _MOST_UNCACHED_BYTES
    if is_small and _is_bytes(tokenizer):
        lengths, about = tokenise(ids := io.BytesIO())
        return _corpus(np.frombuffer(ids.getvalue(), np.uint8), lengths, about)
    if isinstance(tokenizer, Bpe):
        return _cached(
            files, [tokenizer.vocab_size, tokenizer.hidden_by, encoding, field], tokenise
        )
    return _cached(files, [tokenizer.digest, tokenizer.roles, encoding, field], tokenise)


def of_text(text: bytes, tokenizer: Tokenizer | Bpe) -> Corpus:
    """Return a short text that is in no file."""
    decoded, ids = text.decode(errors="ignore"), io.BytesIO()
    lengths, about = _encode(partial(in_pieces, [decoded], PIECE), len(decoded), tokenizer, ids)
    corpus = _corpus(np.frombuffer(ids.getvalue(), about["dtype"]), lengths, about)
    return replace(corpus, ids=np.frombuffer(text, np.uint8)) if _is_bytes(tokenizer) else corpus


def _is_bytes(tokenizer: Tokenizer | Bpe) -> bool:
    return tokenizer == Tokenizer.of("bytes")


def read_token_ids(
    files: Sequence[Path], tokenizer: Tokenizer | None, vocab_size: int | None
) -> Corpus:
    """Read 16-bit ids as nanoGPT writes them, or after the header of llm.c."""
    size = tokenizer.size if tokenizer else vocab_size

    def copy(ids: IO[bytes]) -> tuple[Lengths, dict[str, Any]]:
        largest = max(_copy_ids(file, ids, size) for file in files)
        whole, rest = divmod(ids.tell() // 2, tokens := PIECE // CHARACTERS_PER_TOKEN)
        counts = np.append(np.full(whole, tokens, np.uint16), np.uint16(rest))
        lengths = np.stack([CHARACTERS_PER_TOKEN * counts, 0 * counts, counts], axis=1)
        return lengths, {"dtype": "<u2", "vocab_size": size or largest + 1}

    found = _cached(files, ["ids", size], copy)
    return Corpus(found.ids, found.lengths, found.vocab_size, tokenizer)


def _copy_ids(path: Path, ids: IO[bytes], vocab_size: int | None) -> int:
    """Return the largest."""
    largest = largest_second = 0
    with reading(path):
        size, file = path.stat().st_size, path.open("rb")
    with file:
        file.seek(_LLM_C_HEADER if file.read(4) == _LLM_C_MAGIC else 0)
        while size % 2 == 0 and (block := file.read(2 * _TOKENS_AT_ONCE)):
            some = np.frombuffer(block, "<u2")
            largest = max(largest, int(some.max()))
            largest_second = max(largest_second, int(some[1::2].max(initial=0)))
            if vocab_size and largest >= vocab_size:
                raise MinrankError(
                    f"{path} has the token {largest}, which is past the vocabulary of {vocab_size:,}. "
                    "Name the task.tokenizer that made it, or give a larger task.vocab_size alone."
                )
            ids.write(block)
    # In wider numbers, every second half is next to nothing.
    if largest_second == 0 or largest_second <= _HIGH_HALF < largest:
        raise MinrankError(
            f"{path} does not hold 16-bit token ids: it is empty, cut short or of wider numbers. "
            "Write it with numpy.array(ids, numpy.uint16).tofile, or give the text."
        )
    return largest


def _cached(
    files: Sequence[Path],
    settings: list[Any],
    write: Callable[[IO[bytes]], tuple[Lengths, dict[str, Any]]],
) -> Corpus:
    """One process writes an entry while the others wait. Its description comes last."""
    with reading(files[0]):
        named = [_LAYOUT, settings, [(file.name, content_hash(file)) for file in files]]
    root = user_cache_path("minrank") / "tokens"
    folder = root / hashlib.sha256(json.dumps(named).encode()).hexdigest()[:24]
    try:
        folder.mkdir(0o700, parents=True, exist_ok=True)
        with FileLock(folder.with_suffix(".lock")):
            if corpus := _intact_entry(folder):
                return corpus
            try:
                with (folder / "ids.bin").open("wb") as ids:
                    lengths, about = write(ids)
                    os.fsync(ids.fileno())
                np.save(folder / "lengths.npy", lengths)
                (folder / "about.json").write_text(json.dumps(about))
            except BaseException:
                shutil.rmtree(folder, ignore_errors=True)
                raise
    except OSError as error:
        raise MinrankError(
            f"Cannot write the tokens to {root}: {error.strerror}. Free space there, or set "
            "XDG_CACHE_HOME to another folder."
        ) from error
    return _corpus(Mapped(folder / "ids.bin", about["dtype"]), lengths, about)


def _intact_entry(folder: Path) -> Corpus | None:
    try:
        about = json.loads((folder / "about.json").read_bytes())
        ids, lengths = Mapped(folder / "ids.bin", about["dtype"]), np.load(folder / "lengths.npy")
        return _corpus(ids, lengths, about) if len(ids) == lengths[:, 2].sum() else None
    except (OSError, ValueError, EOFError, KeyError):
        return None


def _corpus(ids: Mapped | NDArray[Any], lengths: Lengths, about: dict[str, Any]) -> Corpus:
    return Corpus(
        ids,
        lengths,
        about["vocab_size"],
        Tokenizer(*about["tokenizer"]) if "tokenizer" in about else None,
        about.get("start", "").encode()[:START],
        about.get("notes", ()),
        about.get("revisions", ()),
    )


def _tokenise(
    paths: Sequence[Path],
    tokenizer: Tokenizer | Bpe,
    encoding: str | None,
    field: str | None,
    ids: IO[bytes],
) -> tuple[Lengths, dict[str, Any]]:
    with reading(paths[0]):
        if (size := sum(path.stat().st_size for path in paths)) > _SLOW_TO_CHECK:
            print(f"Checking {size / 1e9:.1f} GB of text, to tokenise it once.", file=sys.stderr)
    files = [_open(path, encoding, field) for path in paths]
    refuse_unused_field(field, files, "task.")
    if encoding and all(isinstance(file, ParquetText) for file in files):
        raise MinrankError(f"task.encoding is for text, and {paths[0]} is Parquet. Remove it.")
    characters = sum(file.characters for file in files)
    lengths, about = _encode(partial(_pieces, files), characters, tokenizer, ids)
    return lengths, about | {
        "notes": [note for file in files for note in file.notes],
        "revisions": sorted({word for file in files for word in file.revisions}),
    }


def _encode(
    read: Callable[[], Iterator[str]], characters: int, tokenizer: Tokenizer | Bpe, ids: IO[bytes]
) -> tuple[Lengths, dict[str, Any]]:
    """Write the ids of the pieces that `read` gives."""
    if isinstance(tokenizer, Bpe):
        tokenizer = _trained(tokenizer, read(), characters)
    dtype = np.min_scalar_type(tokenizer.size - 1).newbyteorder("<").str
    threads = min(_MOST_THREADS, os.cpu_count() or 1)
    batches = _batched(read(), _PIECES_AT_ONCE)
    encode, lengths, start = _encoder(tokenizer, dtype), array("H"), ""
    bar = tqdm(desc="Tokenising", total=characters, unit="char", unit_scale=True, delay=0.2)
    with bar, ThreadPoolExecutor(threads) as pool:
        for some in _batched(batches, threads):
            for pieces, (encoded, counts) in zip(some, pool.map(encode, some), strict=True):
                ids.write(encoded)
                sizes = (len(piece.encode()) for piece in pieces)
                lengths.extend(chain(*zip(map(len, pieces), sizes, counts, strict=True)))
                start += "".join(pieces).replace(_END_OF_RECORD, "\n") * (len(start) < START)
                bar.update(sum(map(len, pieces)))
    return np.frombuffer(lengths, np.uint16).reshape(-1, 3), {
        "dtype": dtype,
        "vocab_size": tokenizer.size,
        "tokenizer": [tokenizer.definition, tokenizer.roles],
        "start": start[:START],
    }


def _open(path: Path, encoding: str | None, field: str | None) -> TextFile | ParquetText:
    with reading(path):
        if path.is_file():
            with path.open("rb") as file:
                if file.read(5) == b"PAR1\x15":
                    return ParquetText.open(path, field)
    return TextFile.open(path, encoding, field, "task.")


def _pieces(files: Sequence[TextFile | ParquetText]) -> Iterator[str]:
    def blocks() -> Iterator[str]:
        last = "\n"
        for file in files:
            yield "" if last[-1:].isspace() else "\n"
            with reading(file.path):
                for last in filter(None, file.blocks(_END_OF_RECORD)):
                    yield last

    return in_pieces(blocks(), PIECE)


def _trained(bpe: Bpe, pieces: Iterable[str], characters: int) -> Tokenizer:
    """A long text is sampled evenly."""
    block, hidden = bpe.hidden(characters)
    every = 1 + characters // _MOST_BPE_CHARACTERS

    def texts() -> Iterator[str]:
        place = 0
        for piece in pieces:
            if place // block not in hidden and place // block % every == 0:
                yield piece.replace(_END_OF_RECORD, "\n")
            place += len(piece)

    return Tokenizer.of("bpe", list(texts()), bpe.vocab_size)


def _encoder(tokenizer: Tokenizer, dtype: str) -> Callable[[list[str]], tuple[bytes, list[int]]]:
    """Return a function from pieces to their ids, and how many each has."""
    end, is_bytes = "\n" + _end_token(tokenizer), _is_bytes(tokenizer)
    whole, first, spaced, bare = tokenizer.encode(["a the", "a", " the", "the"])
    # SentencePiece puts a space before every text, so a piece must not bring its own.
    dropped = " " if whole != first + spaced and whole == first + bare else ""

    def encode(pieces: list[str]) -> tuple[bytes, list[int]]:
        texts = [piece.replace(_END_OF_RECORD, end).removeprefix(dropped) for piece in pieces]
        if is_bytes:
            encoded = [text.encode() for text in texts]
            return b"".join(encoded), list(map(len, encoded))
        ids = tokenizer.encode(texts)
        return np.fromiter(chain(*ids), dtype).tobytes(), list(map(len, ids))

    return encode


def _end_token(tokenizer: Tokenizer) -> str:
    return tokenizer.roles.get("eos_token", "")


def _batched(items: Iterable[Any], size: int) -> Iterator[list[Any]]:
    items = iter(items)
    while batch := list(islice(items, size)):
        yield batch
