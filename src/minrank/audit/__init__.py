"""Pretrained models. The only place that imports transformers, and only once it is needed."""
