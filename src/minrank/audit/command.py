"""minrank audit checkpoint=NAME_OR_DIR text=FILE [key=value ...]

Measure the ranks of every head of a pretrained model on your text, and the test loss when the
heads are truncated. Writes heads.csv, truncation.csv, summary.json, report.html and the projections.

keys:
  checkpoint        a folder, or a name on the Hugging Face hub: GPT-2, OPT, GPT-NeoX, Llama,
                    Mistral, Qwen2, Qwen3, Gemma 3, BERT, DistilBERT, RoBERTa or XLM-RoBERTa
  text              a text or JSON Lines file, or several to compare: a.txt,b.txt
  encoding=null     such as cp1251; null tells UTF-8, UTF-16, UTF-32 and Windows-1252 apart
  text_field=null   the field of JSON Lines that holds the text; null takes `text`
  ranks=null        the ranks to try, as [16,32]; null takes 1/4, 1/2 and 3/4 of the head size
  loss_budget=null  find the smallest rank that adds at most this many nats, and confirm it
  share=null        group (a projection for each key head; the default for grouped queries) or head
  context=null      tokens in a window; null takes 256, or what the model allows
  tokens=8192       how many tokens to use, from all over the text; null takes every one
  device=auto       auto, cpu, cuda, cuda:1, mps, ...
  dtype=float32     float32, bfloat16, float16, or auto for the checkpoint's own
  seed=0            how the text is split, and which tokens are masked
  out=null          folder for the results; the same one resumes
  logger=wandb      or csv; logger.project, logger.entity and logger.tags are as for train

example:
  minrank audit checkpoint=distilbert/distilgpt2 text=notes.txt loss_budget=0.05
"""

from collections.abc import Sequence
from dataclasses import dataclass

from minrank.audit.files import AuditSettings
from minrank.config.arguments import Flags
from minrank.pretrained.command import PretrainedKeys, read_arguments


@dataclass(frozen=True, kw_only=True)
class AuditKeys(PretrainedKeys, AuditSettings):
    pass


def main(arguments: Sequence[str]) -> int:
    flags = Flags("audit", __doc__).read(arguments)
    keys = read_arguments(flags.arguments, AuditKeys)
    from minrank.audit.api import audit_model

    audit_model(**keys)
    return 0
