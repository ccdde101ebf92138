"""A language model of Hugging Face transformers, to train from scratch and to ship as it is."""

import json
import shutil
from contextlib import suppress
from pathlib import Path
from typing import Any

from torch import Tensor

from minrank.data.tokenizer import Tokenizer
from minrank.errors import MinrankError
from minrank.models import families
from minrank.models.base import AnyBatch, Model
from minrank.models.families import Fields
from minrank.signature import Signature

_DESCRIBED = (
    "hidden_size",
    "num_hidden_layers",
    "num_attention_heads",
    "num_key_value_heads",
    "intermediate_size",
    "vocab_size",
)
_CHUNK_SIZES = ("chunk_size", "mamba_chunk_size")
_ALONE = """This is the control without attention. It was trained and judged on each token alone, so
call it on sequences of length 1.
"""
_OTHER_TOKENIZER = """For this family, AutoTokenizer splits text by other rules than those of the training.
Load the tokenizer with PreTrainedTokenizerFast.from_pretrained.
"""


class Transformers(Model):
    """Any causal family of transformers, untrained, with `rank` in one field of its config.

    Args:
        family: a `model_type`, such as `qwen3`. By default `llama`, or that of `like`.
        like: a folder or a hub name, whose config gives the sizes. By default they are small.
        like_config: that config. A run keeps it, and so loads without the checkpoint.
        rank_key: the field that gets `rank`.
        config: fields to set.
        attention: false shows the model each token alone.
    """

    accepts = ("tokens",)
    skips_rejected_sizes = True

    def __init__(
        self,
        *,
        signature: Signature,
        rank: int,
        family: str | None = None,
        like: str | None = None,
        like_config: Fields | None = None,
        rank_key: str = "head_dim",
        config: Fields | None = None,
        attention: bool | None = None,
    ) -> None:
        super().__init__(signature=signature, rank=rank)
        if signature.outputs != "labels" or signature.per_sequence or signature.padded:
            raise MinrankError(
                "model=transformers predicts a token at each position, with no padding, and this "
                "task asks for something else. Use task=text, or another model."
            )
        start = like_config or (families.read_fields(like) if like else None)
        self.family = _family(family, like, start)
        names = families.field_names(self.family)
        self.rank_key = names.get(rank_key, rank_key)
        given = {names.get(name, name): value for name, value in (config or {}).items()}
        if self.rank_key in given:
            raise MinrankError(
                f"model.config.{rank_key} is the field that gets rank. Set rank, or choose another "
                "model.rank_key."
            )
        length = max(signature.seq_len, signature.test_seq_len or 0)
        start = start or families.small_fields(self.family, given, length)
        self.fields = self._for_the_task(start, given, length)
        """All but the rank."""
        families.refuse_unread_fields(self.family, self.fields, given)
        families.require_size(self.family, self.fields, self.rank_key, rank)
        self.attends = attention is not False
        # A recurrence fills each sequence up to whole chunks, whose size changes no output.
        chunks = {name: 1 for name in _CHUNK_SIZES if name in self.fields and not self.attends}
        self.network: Any = families.build(
            self.family, self.fields | chunks | {self.rank_key: rank}
        )
        self._balancing_loss: Tensor | None = None

    def _for_the_task(self, start: Fields, given: Fields, length: int) -> Fields:
        names = families.field_names(self.family)
        tokens = max(self.signature.input_size, self.signature.output_size)
        fields = start | families.vocabulary_fields(self.family, tokens)
        fields |= {"is_decoder": True} if "is_decoder" in names else {}
        for name, value in given.items():
            merges = isinstance(value, dict) and isinstance(fields.get(name), dict)
            fields[name] = fields[name] | value if merges else value
        for name, least, what in (
            ("vocab_size", tokens, f"the task has {tokens:,} tokens"),
            ("max_position_embeddings", length, f"the task's sequences have {length:,} tokens"),
        ):
            if isinstance(size := fields.get(names.get(name, name)), int) and size < least:
                raise MinrankError(
                    f"The model has {name}={size}, and {what}. Set model.config.{name}={least}."
                )
        return fields

    def forward(self, x: Tensor) -> Tensor:
        sequences = x if self.attends else x.reshape(-1, 1)
        output = self.network(input_ids=sequences.long(), use_cache=False)
        self._balancing_loss = output.get("aux_loss") if self.training else None
        logits: Tensor = output.logits.reshape(*x.shape, -1)
        if self.signature.output_size < self.signature.input_size:
            return logits[..., : self.signature.output_size]
        return logits

    def training_step(self, batch: AnyBatch, batch_idx: int) -> Tensor:
        """With `output_router_logits`, a mixture of experts adds a loss, as it does in transformers."""
        loss = super().training_step(batch, batch_idx)
        extra, self._balancing_loss = self._balancing_loss, None
        return loss if extra is None else loss + self.network.config.router_aux_loss_coef * extra

    @property
    def usual_rank(self) -> int | None:
        """The size that the field has when left alone, which is what a search compares with."""
        config = families.make_config(self.family, self.fields)
        size = getattr(config, self.rank_key, None)
        if size is None and self.rank_key == "head_dim":
            return int(config.hidden_size // config.num_attention_heads)
        if "window" in self.rank_key:
            return min(size or self.signature.seq_len, self.signature.seq_len)
        return size if isinstance(size, int) else None

    def activations(self) -> int:
        """A few numbers for each output of each matrix, the logits among them."""
        body = self.network.base_model
        tables = {id(self.network.get_input_embeddings().weight)}
        outputs = sum(w.shape[-2] for w in body.parameters() if w.ndim > 1 and id(w) not in tables)
        return int(4 * self.signature.seq_len * (outputs + self.network.config.vocab_size))

    def count_state(self) -> int | None:
        """The numbers in the model's own cache, after one sequence."""
        if not self.attends:
            return 0
        was_training = self.network.training
        size = families.cache_size(self.network.eval(), self.signature.seq_len)
        self.network.train(was_training)
        return size

    def built_arguments(self) -> dict[str, Any]:
        sizes = {name: getattr(self.network.config, name, None) for name in _DESCRIBED}
        return {"family": self.family} | {
            f"config.{name}": size for name, size in sizes.items() if size and name != self.rank_key
        }

    def describe_architecture(self) -> str:
        _, *sizes = self.built_arguments().items()
        listed = " ".join(f"{key.removeprefix('config.')}={value}" for key, value in sizes)
        return f"{self.family} with rank as {self.rank_key}; {listed}"

    def save_pretrained(self, folder: Path, tokenizer: Tokenizer | None) -> None:
        """Write a checkpoint that transformers loads by itself."""
        if tokenizer:
            for config in (self.network.config, self.network.generation_config):
                for role in tokenizer.roles.keys() & {"bos_token", "eos_token"}:
                    setattr(config, f"{role}_id", tokenizer.id_of(role))
        with families.quietly():
            self.network.save_pretrained(folder)
        for weights in folder.glob("*.safetensors"):  # They are written for their owner alone.
            shutil.copymode(folder / "config.json", weights)
        cautions = [] if self.attends else [_ALONE]
        if tokenizer:
            tokenizer.save(folder)
            cautions += [] if _loads_unchanged(tokenizer, folder) else [_OTHER_TOKENIZER]
        if cautions:
            (folder / "README.md").write_text("\n".join(cautions))


def _loads_unchanged(tokenizer: Tokenizer, folder: Path) -> bool:
    """For a few families, such as qwen2, AutoTokenizer keeps only the vocabulary."""
    with families.quietly(), suppress(Exception):  # Each of their classes fails in its own way.
        loaded = families.transformers().AutoTokenizer.from_pretrained(
            folder, trust_remote_code=False
        )
        own, found = (
            json.loads(t) for t in (tokenizer.definition, loaded.backend_tokenizer.to_str())
        )
        return all(own[part] == found[part] for part in ("normalizer", "pre_tokenizer"))
    return False


def _family(family: str | None, like: str | None, like_config: Fields | None) -> str:
    chosen = families.causal_family(family or "llama", f"model.family={family}")
    if like_config is None:
        return chosen
    kind = str(like_config.get("model_type"))
    own = families.causal_family(kind, f"The {kind} of model.like={like}")
    if family and chosen != own:
        raise MinrankError(
            f"model.like={like} is a {own}, and not a {family}. Remove model.family."
        )
    return own
