"""Opens a user's file: tells its format, unpacks and decodes it, and words what goes wrong."""

import codecs
import gzip
import io
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Literal, cast

import chardet

from minrank.data.shards import shards_of
from minrank.errors import OUR_BUG, MinrankError, first_line
from minrank.limits import available_memory, require_memory

_UNICODE = ["ascii", "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"]
# Given more to choose from, the library takes a table with a few accents for Greek or Thai.
_CODE_PAGES = ["cp1252", "cp1250", "cp1251", "gb18030", "cp932", "cp949"]
_BLOCK = 2**20

Format = Literal["folder", "npz", "safetensors", "pt", "parquet", "text", "shards"]
TABLES = ("parquet", "text", "shards")
SAVE_ARRAYS = 'Save the arrays with numpy.savez("data.npz", X=X, Y=Y).'
MAP_INSTEAD = (
    "Save the arrays as X.npy and Y.npy in a folder, which is not loaded, and give that folder."
)
# The most that a file grows: reading takes a few copies, and standardising widens narrow numbers.
_GROWTH = 8


@contextmanager
def reading(path: Path, fix: str = "Check task.path.") -> Iterator[None]:
    """Turn what the system refuses into a message. Any other exception is a bug of ours."""
    try:
        yield
    except OSError as error:
        raise MinrankError(f"Cannot read {path}: {error.strerror or error}. {fix}") from error
    except MemoryError as error:
        raise too_large(path) from error
    except Exception as error:
        if not isinstance(error, MinrankError) and OUR_BUG not in getattr(error, "__notes__", ()):
            error.add_note(OUR_BUG)
        raise


@contextmanager
def parsing(path: Path) -> Iterator[None]:
    """Blame the file for a library's failure to parse it. Keep our own code outside this."""
    try:
        yield
    except (MinrankError, MemoryError, FileNotFoundError, PermissionError, IsADirectoryError):
        raise
    except Exception as error:  # Each format's parser has exceptions of its own.
        if "memory" in str(error).lower().replace(str(path).lower(), ""):
            raise too_large(path) from error
        raise damaged(path, error) from error


def too_large(path: Path) -> MinrankError:
    return MinrankError(f"{path} does not fit in the memory available. {MAP_INSTEAD}")


def damaged(path: Path, error: Exception) -> MinrankError:
    return MinrankError(
        f"{path} is truncated or damaged ({first_line(error)}). Copy or save it again."
    )


def require_room(path: Path) -> None:
    """Refuse a file that is too much to work with once it is unpacked."""
    available = available_memory()
    with path.open("rb") as file:
        zipped = file.read(4) == b"PK\x03\x04"
    if zipped:
        with parsing(path), zipfile.ZipFile(path) as archive:
            members = archive.infolist()
        size = sum(member.file_size for member in members)
    else:
        size = unpacked_size(path, available // _GROWTH, MAP_INSTEAD)
    what = f"{path} holds {size / 1e6:,.0f} MB. Room for {_GROWTH} times that"
    require_memory(_GROWTH * size, available, what, MAP_INSTEAD)


def format_of(path: Path) -> Format:
    """Tell the format from the contents, since numpy and people both change file endings."""
    with reading(path):
        if shards_of(path):
            return "shards"
    if path.is_dir():
        return "folder"
    with reading(path), path.open("rb") as file:
        head = file.read(9)
        if not head:
            raise MinrankError(f"{path} is empty. Copy or save it again.")
        if head[5:] == b"\0\0\0{":
            return "safetensors"
        if head.startswith((b"PK\x03\x04", b"PK\x05\x06")):
            with parsing(path), zipfile.ZipFile(file) as archive:
                names = archive.namelist()
            if "[Content_Types].xml" in names or "mimetype" in names:
                raise MinrankError(f"{path} is a workbook or a document. Save the table as CSV.")
            return "pt" if any(name.endswith("data.pkl") for name in names) else "npz"
    if head.startswith(b"\x80"):
        return "pt"
    if head.startswith(b"\x93NUMPY"):
        raise MinrankError(
            f"{path} holds one unnamed array, and both X and Y are needed. "
            f"Give a folder with X.npy and Y.npy. Or: {SAVE_ARRAYS}"
        )
    if head.startswith(b"PAR1"):
        return "parquet"
    if path.suffix.lower() in (".npz", ".safetensors", ".pt"):
        raise MinrankError(
            f"{path} is not a .npz, .safetensors or .pt file. If it is a table, end its name "
            f"with .csv or .jsonl. {SAVE_ARRAYS}"
        )
    return "text"


@dataclass(frozen=True)
class Decoder:
    path: Path
    encoding: str
    guessed: bool = False
    prefix: str = ""
    """What stands before the key `encoding`, for messages."""

    @classmethod
    def of(cls, path: Path, encoding: str | None, prefix: str) -> "Decoder":
        """With no encoding, the file is read whole to find one."""
        if encoding:
            return cls(path, _known(encoding, prefix), False, prefix)
        with open_bytes(path) as file:
            data = file.read()
        found = _likeliest(data)
        if found is None or (_known(found, prefix) in _CODE_PAGES and _is_mixed(data)):
            raise MinrankError(
                f"{path} is not UTF-8 (see line {_first_bad_line(path, 'utf-8')}): it is binary, "
                "cut short, or in another encoding or a mix. Save it as plain text in UTF-8, or "
                f"name its encoding, as in {prefix}encoding=cp1253."
            )
        name = _known(found, prefix)
        return cls(path, "utf-8" if name in ("ascii", "utf-8-sig") else name, True, prefix)

    @property
    def notes(self) -> list[str]:
        if not self.guessed or self.encoding == "utf-8":
            return []
        return [
            f"{self.path.name} is not UTF-8, and was read as {self.encoding}. "
            f"If that is wrong, set {self.prefix}encoding."
        ]

    def was_misread(self, text: str) -> bool:
        """Whether earlier releases garbled this part, as they took any code page for cp1252."""
        if not self.guessed or self.encoding not in _CODE_PAGES:
            return False
        return text.encode(self.encoding, "replace").decode("cp1252", "replace") != text

    @contextmanager
    def open(self, newline: str | None = None) -> Iterator[IO[str]]:
        try:
            with open_bytes(self.path) as file:
                yield io.TextIOWrapper(file, self.encoding, newline=newline)
        except UnicodeError as error:
            raise MinrankError(
                f"Line {_first_bad_line(self.path, self.encoding)} of {self.path} is not "
                f"{self.encoding}: the file is cut short, binary or in another encoding. "
                f"Check {self.prefix}encoding."
            ) from error


def _is_gzipped(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(2) == b"\x1f\x8b"


@contextmanager
def open_bytes(path: Path) -> Iterator[IO[bytes]]:
    try:
        with gzip.open(path) if _is_gzipped(path) else path.open("rb") as file:
            yield cast(IO[bytes], file)
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise damaged(path, error) from error


def unpacked_size(path: Path, most: int, fix: str) -> int:
    """Return the file's bytes once unpacked. A gzip that holds over `most` is refused.

    They are counted, since the size that gzip stores wraps at 4 GiB and covers only its last member.
    """
    if not _is_gzipped(path):
        return path.stat().st_size
    size = 0
    with open_bytes(path) as file:
        while block := file.read(_BLOCK):
            if (size := size + len(block)) > most:
                raise MinrankError(
                    f"{path} unpacks to over {most / 1e6:,.0f} MB, which is too much for the "
                    f"memory available. {fix}"
                )
    return size


def _likeliest(data: bytes) -> str | None:
    matches = chardet.detect_all(
        data,
        ignore_threshold=True,
        max_bytes=len(data) + 1,
        include_encodings=_UNICODE + _CODE_PAGES,
        no_match_encoding=None,
    )
    # A few labels can leave a tie, as between niño and nińo. It goes to the commonest code page.
    best = max(matches, key=lambda m: (round(m["confidence"], 4), m["encoding"] == "Windows-1252"))
    return best["encoding"]


def _known(encoding: str, prefix: str) -> str:
    try:
        "a".encode(encoding)
    except (LookupError, ValueError) as error:
        raise MinrankError(
            f"{prefix}encoding={encoding} is not a text encoding. Use one of Python's names, such "
            "as utf-8, cp1251 or gbk."
        ) from error
    return codecs.lookup(encoding).name


def _is_mixed(data: bytes) -> bool:
    """Whether most characters outside ASCII are valid UTF-8, which any code page would garble."""
    text = data.decode(errors="replace")
    return 2 * text.count("\ufffd") <= len(text) - len(text.encode("ascii", "ignore"))


def _first_bad_line(path: Path, encoding: str) -> int:
    line = 1
    # UTF-16 with no byte-order mark fails whatever `errors` says.
    with suppress(UnicodeError), open_bytes(path) as file:
        text = io.TextIOWrapper(file, encoding, errors="replace")
        while block := text.read(_BLOCK):
            good, bad, _ = block.partition("\ufffd")
            line += good.count("\n")
            if bad:
                break
    return line
