# Any causal language model of Hugging Face transformers, untrained. Each run leaves it in hf/
_target_: minrank.Transformers
family: null  # a model_type, such as qwen3 or mamba2; null is llama, or that of model.like
like: null  # a folder or hub name, whose config.json gives the sizes; null takes small ones
like_config: null  # the contents of that file, which a run keeps
rank_key: head_dim  # the field that gets `rank`, such as kv_lora_rank or state_size
config: null  # fields to set, as in model.config.hidden_size=128
attention: null  # false shows the model each token alone
