"""minrank shrink checkpoint=NAME_OR_DIR text=FILE cache=FRACTION [key=value ...]
minrank shrink checkpoint=NAME_OR_DIR data=TABLE rank=SIZE [key=value ...]

With text, save a causal language model with a smaller key-value cache in out/model, and report the
loss, memory and speed of that model. The report compares it with the original's cache in 8 and 4
bits, and says which to choose. With data, save any transformers text model with smaller heads, as
out/model/model.pt2. The exit code is 1 if a test set does not confirm loss_budget or tolerance.

keys with text:
  checkpoint        a folder, or a name on the Hugging Face hub: GPT-2, OPT, GPT-NeoX, Llama,
                    Mistral, Qwen2, Qwen3 or Gemma 3
  text              a text or JSON Lines file, or several to fit on together: a.txt,b.txt
  cache=null        the fraction of the whole key-value cache to keep, above 0 and up to 1
  loss_budget=null  in place of cache: keep the least that adds at most this many nats
  share=layer       layer (one latent for each layer: the smallest cache) or head (narrower heads)
  parts=both        both keys and values, or keys alone
  test_text=null    further files to test on
  distill_steps=0   fine-tune the new attention on the original's predictions, a window a step
  distill_lr=0.003  its learning rate, as a fraction of each weight's size
  curve=null        other fractions to compare in the report, as [0.25,0.5]; [] skips them
  context=null      tokens in a window; null takes 256, or what the model allows
  tokens=16384      how many tokens to use, from all over the text; null takes every one
  encoding=null     such as cp1251; null tells UTF-8, UTF-16, UTF-32 and Windows-1252 apart
  text_field=null   the field of JSON Lines that holds the text; null takes `text`
  device=auto       auto, cpu, cuda, cuda:1, mps, ...
  dtype=float32     float32, bfloat16, float16, or auto for the checkpoint's own
  seed=0            how the text is split
  out=null          folder for the results; the same one resumes, and reuses the fit
  logger=wandb      or csv; logger.project, logger.entity and logger.tags are as for train

keys with data (and checkpoint, encoding, device, dtype, seed, out and logger):
  data              a table of sentences, with or without labels: CSV, JSON Lines, Parquet, ...
  rank=null         the query-key and value size of every head
  tolerance=null    in place of rank: the smallest sizes, layer by layer, that lose at most this
  metric=null       accuracy, f1, auroc or mae; null takes accuracy for a classifier with labels,
                    and else how far the output moves
  output=auto       whether it moves as logits (KL divergence) or as features (relative error)
  text_column=null  target_columns=null  split_column=null  null finds them by their names
  curve=null        other head sizes to compare in the report, as [8,16]; [] skips them
  context=null      the most tokens read of a sentence; null takes 512, or what the model allows
  train_examples=512  test_examples=4096  the most to fit on, and to validate and test on

examples:
  minrank shrink checkpoint=distilbert/distilgpt2 text=notes.txt cache=0.25
  minrank shrink checkpoint=./my-classifier data=reviews.csv tolerance=0.02
"""

from collections.abc import Sequence
from dataclasses import dataclass, fields

from minrank.config.arguments import Flags, key_values
from minrank.pretrained.command import PretrainedKeys, read_arguments
from minrank.shrink.files import ModuleSettings, ShrinkSettings, wrong_key


@dataclass(frozen=True, kw_only=True)
class ShrinkKeys(PretrainedKeys, ShrinkSettings):
    test_text: list[str] | str | None = None


@dataclass(frozen=True, kw_only=True)
class ModuleKeys(PretrainedKeys, ModuleSettings):
    data: str
    metric: str | None = None
    text_column: str | None = None
    target_columns: list[str] | str | None = None
    split_column: str | None = None


def main(arguments: Sequence[str]) -> int:
    flags = Flags("shrink", __doc__).read(arguments)
    given = key_values(flags.arguments)
    kind, other = (ModuleKeys, ShrinkKeys) if "data" in given else (ShrinkKeys, ModuleKeys)
    for key in {own.name for own in fields(other)} - {own.name for own in fields(kind)}:
        if key in given:
            raise wrong_key(key, has_data="data" in given)
    keys = read_arguments(flags.arguments, kind)
    from minrank.shrink.api import shrink_model

    return int(shrink_model(**keys).missed_budget)
