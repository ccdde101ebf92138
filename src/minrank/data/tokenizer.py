"""Turns text into token ids: its bytes, a vocabulary trained on it, or a tokenizer that exists."""

import hashlib
import json
import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

import tokenizers
from tokenizers import decoders, models, pre_tokenizers, trainers

from minrank.errors import MinrankError, did_you_mean, first_line

# Runs train in forked workers, and the library's threads do not survive a fork.
os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")

BYTES = 256
END_OF_TEXT = "<|endoftext|>"
_ROLES = ("bos_token", "eos_token", "pad_token", "unk_token")
_FILES = ["*token*.json", "config.json", "vocab.*", "merges.txt", "*.model"]


@dataclass(frozen=True)
class Tokenizer:
    """Plain text and dicts, so that a checkpoint can hold it and no code runs when it is loaded.

    >>> Tokenizer.of("bytes").encode(["né"])
    [[110, 195, 169]]
    """

    definition: str = field(repr=False)
    """The contents of a tokenizer.json."""
    roles: dict[str, str] = field(default_factory=dict)
    """The special tokens, under transformers' names for them, such as `eos_token`."""

    @classmethod
    def of(
        cls,
        name: str,
        texts: Iterable[str] = (),
        vocab_size: int = 1024,
        *,
        prefix_space: bool = False,
    ) -> "Tokenizer":
        """`name` is `bytes`, `bpe`, a folder or a hub name. Only `bpe` uses the other arguments.

        `bytes` and `bpe` take any script, and have no unknown token. With `prefix_space`, a text's
        first word gets the tokens that it has elsewhere, and decodes with a space before it.
        """
        if name == "bytes":
            return cls(_byte_level(models.BPE(_byte_ids(), []), False).to_str())
        if name == "bpe":
            return cls(_trained(texts, vocab_size, prefix_space), {"eos_token": END_OF_TEXT})
        return _named(name)

    @cached_property
    def _library(self) -> tokenizers.Tokenizer:
        return tokenizers.Tokenizer.from_str(self.definition)

    @cached_property
    def size(self) -> int:
        """One more than the largest id. A `bpe` of a short text has fewer than it was allowed."""
        return int(max(self._library.get_vocab().values())) + 1

    @property
    def digest(self) -> str:
        """Equal for equal tokenizers, for a run's id."""
        return hashlib.sha256(self.definition.encode()).hexdigest()[:12]

    def id_of(self, role: str) -> int | None:
        return self._library.token_to_id(self.roles[role]) if role in self.roles else None

    def encode(self, texts: Sequence[str]) -> list[list[int]]:
        """Return each text's ids, with no special tokens added."""
        encoded = self._library.encode_batch_fast(list(texts), add_special_tokens=False)
        return [each.ids for each in encoded]

    def decode(self, ids: Sequence[int]) -> str:
        return str(self._library.decode(list(ids), skip_special_tokens=False))

    def save(self, folder: Path) -> None:
        """Write the two files that `AutoTokenizer.from_pretrained(folder)` reads."""
        config = {"tokenizer_class": "PreTrainedTokenizerFast", **self.roles}
        (folder / "tokenizer.json").write_text(self.definition, encoding="utf-8")
        (folder / "tokenizer_config.json").write_text(json.dumps(config), encoding="utf-8")


def refuse_unused_size(name: str, vocab_size: int | None) -> None:
    if vocab_size is not None and name != "bpe":
        raise MinrankError(
            f"task.vocab_size is for task.tokenizer=bpe, and {name} has a vocabulary of its own. "
            "Remove one of the two."
        )


def _byte_ids() -> dict[str, int]:
    """The library writes a visible byte as its own character, and the others from U+0100 on."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    hidden = (letter for letter in alphabet if ord(letter) >= BYTES)
    return {chr(byte) if chr(byte) in alphabet else next(hidden): byte for byte in range(BYTES)}


def _byte_level(model: models.BPE, prefix_space: bool) -> tokenizers.Tokenizer:
    tokenizer = tokenizers.Tokenizer(model)
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=prefix_space)
    tokenizer.decoder = decoders.ByteLevel()
    return tokenizer


def _trained(texts: Iterable[str], vocab_size: int, prefix_space: bool) -> str:
    if not BYTES < vocab_size <= 10**6:
        raise MinrankError(
            f"task.vocab_size={vocab_size} must be from {BYTES + 1} to 1,000,000: a bpe has a "
            "token for each byte, and one that ends a text."
        )
    tokenizer = _byte_level(models.BPE(), prefix_space)
    trainer = trainers.BpeTrainer(
        vocab_size=vocab_size,
        min_frequency=2,
        special_tokens=[END_OF_TEXT],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    tokenizer.train_from_iterator(texts, trainer)
    return str(tokenizer.to_str())


def _named(name: str) -> Tokenizer:
    path = Path(os.path.expanduser(name))  # noqa: PTH111  Path's raises on an unknown user.
    if not name or not path.exists():
        path = _download(name)
    file = path / "tokenizer.json" if path.is_dir() else path
    try:
        found = tokenizers.Tokenizer.from_file(str(file)) if file.exists() else _converted(path)
        roles = _roles(file.parent, found)
    except Exception as error:  # The library raises no class of its own.
        raise MinrankError(
            f"task.tokenizer={name} has no tokenizer.json that can be read "
            f"({first_line(error)[:200]}). Give a folder that tokenizer.save_pretrained wrote."
        ) from error
    found.no_padding()
    found.no_truncation()
    return Tokenizer(found.to_str(), roles)


def _converted(folder: Path) -> tokenizers.Tokenizer:
    """Older models have only a vocab.txt or a SentencePiece file, which transformers can read."""
    from transformers import AutoTokenizer

    found = AutoTokenizer.from_pretrained(folder, trust_remote_code=False, local_files_only=True)
    # With no files, transformers makes an empty tokenizer and does not say so.
    if len(found) <= len(set(found.all_special_ids)) + 1:
        raise FileNotFoundError("there is no vocabulary")
    return found.backend_tokenizer


def _roles(folder: Path, tokenizer: tokenizers.Tokenizer) -> dict[str, str]:
    said: dict[str, object] = {"eos_token": END_OF_TEXT}
    for file in (folder / "special_tokens_map.json", folder / "tokenizer_config.json"):
        if file.is_file():
            said |= json.loads(file.read_bytes())
    tokens = {role: said.get(role) for role in _ROLES}
    texts = {role: t.get("content") if isinstance(t, dict) else t for role, t in tokens.items()}
    return {
        role: text
        for role, text in texts.items()
        if isinstance(text, str) and tokenizer.token_to_id(text) is not None
    }


def _download(name: str) -> Path:
    """An earlier download is used as it is, so that each run of a sweep asks no server."""
    import huggingface_hub as hub

    try:
        for file in ("tokenizer.json", "vocab.txt"):
            if isinstance(cached := hub.try_to_load_from_cache(name, file), str):
                return Path(cached).parent
        return Path(hub.snapshot_download(name, allow_patterns=_FILES, ignore_patterns=["*/*"]))
    except Exception as error:  # The hub's HTTP library changes between its releases.
        raise MinrankError(
            f"task.tokenizer={name} is not bytes, bpe or a folder, and the Hugging Face hub did not "
            f"give it ({type(error).__name__}).{did_you_mean(name, ['bytes', 'bpe'])} Check the "
            "name and the network."
        ) from error
