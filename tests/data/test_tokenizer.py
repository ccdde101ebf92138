import random

import pytest

from minrank.data.tokenizer import Tokenizer
from minrank.errors import MinrankError

pytestmark = pytest.mark.quick
TEXTS = [
    "a fine film , a fine cast",
    "очень хороший фильм",
    "良い映画です",
    " two  spaces\n\t🙂",
] * 3


def test_bytes_are_those_of_utf8():
    rng = random.Random(0)
    texts = ["".join(map(chr, range(256))), "".join(chr(rng.randrange(0xD000)) for _ in range(900))]
    tokenizer = Tokenizer.of("bytes")
    assert tokenizer.encode(texts) == [list(text.encode()) for text in texts]
    assert tokenizer.size == 256


def test_a_trained_vocabulary_is_repeatable_shorter_and_loses_nothing():
    tokenizer = Tokenizer.of("bpe", TEXTS, 300)
    assert tokenizer == Tokenizer.of("bpe", reversed(TEXTS), 300)
    assert tokenizer.size == 300
    assert len(tokenizer.encode(TEXTS)[0]) < len(TEXTS[0]) / 2
    texts = [*TEXTS, "שלום, never seen"]
    assert list(map(tokenizer.decode, tokenizer.encode(texts))) == texts


@pytest.mark.parametrize("name", ["bytes", "bpe"])
def test_a_saved_tokenizer_is_read_back_here_and_by_transformers(name, tmp_path):
    from transformers import AutoTokenizer

    tokenizer = Tokenizer.of(name, TEXTS, 300)
    tokenizer.save(tmp_path)
    assert Tokenizer.of(str(tmp_path)) == tokenizer
    theirs = AutoTokenizer.from_pretrained(tmp_path)
    assert theirs(TEXTS)["input_ids"] == tokenizer.encode(TEXTS)
    assert (len(theirs), theirs.eos_token_id) == (tokenizer.size, tokenizer.id_of("eos_token"))


def test_a_folder_with_only_a_word_list(tmp_path):
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "a", "fine", "film", "##s"]
    (tmp_path / "vocab.txt").write_text("\n".join(words))
    (tmp_path / "config.json").write_text('{"model_type": "bert"}')
    assert Tokenizer.of(str(tmp_path)).encode(["A fine films"]) == [[5, 6, 7, 8]]


def test_bad_names_and_sizes(tmp_path):
    (tmp_path / "tokenizer.json").write_text("{")
    with pytest.raises(MinrankError, match="that can be read"):
        Tokenizer.of(str(tmp_path))
    with pytest.raises(MinrankError, match="is not bytes, bpe or a folder"):
        Tokenizer.of("./no/such/folder")
    with pytest.raises(MinrankError, match="from 257"):
        Tokenizer.of("bpe", TEXTS, 100)
