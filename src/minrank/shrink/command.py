"""minrank shrink checkpoint=NAME_OR_DIR text=FILE cache=FRACTION [key=value ...]

Save a pretrained language model with a smaller key-value cache in out/model, and report the loss,
memory and speed of that model. The report compares it with the original's cache in 8 and 4 bits,
and says which to choose. The exit code is 1 if it misses its loss_budget on a test text.

keys:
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

example:
  minrank shrink checkpoint=distilbert/distilgpt2 text=notes.txt cache=0.25
"""

from collections.abc import Sequence
from dataclasses import dataclass

from minrank.config.arguments import Flags
from minrank.pretrained.command import PretrainedKeys, read_arguments
from minrank.shrink.files import ShrinkSettings


@dataclass(frozen=True, kw_only=True)
class ShrinkKeys(PretrainedKeys, ShrinkSettings):
    test_text: list[str] | str | None = None


def main(arguments: Sequence[str]) -> int:
    flags = Flags("shrink", __doc__).read(arguments)
    keys = read_arguments(flags.arguments, ShrinkKeys)
    from minrank.shrink.api import shrink_model

    return int(shrink_model(**keys).missed_budget)
