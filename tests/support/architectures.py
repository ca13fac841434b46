"""Architectures from transformers, shrunk, with a batch for each. Nothing is downloaded.

transformers is imported late, because that takes seconds.
"""

import copy
from typing import Any

import torch

MAX_PARAMETERS = 12e6
VOCABULARY = 99
# An architecture gets the first of these heads that transformers has for it.
HEADS = {
    "AutoModelForSeq2SeqLM": "MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES",
    "AutoModelForMaskedLM": "MODEL_FOR_MASKED_LM_MAPPING_NAMES",
    "AutoModelForCausalLM": "MODEL_FOR_CAUSAL_LM_MAPPING_NAMES",
    "AutoModelForImageClassification": "MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING_NAMES",
    "AutoModelForCTC": "MODEL_FOR_CTC_MAPPING_NAMES",
}
# A size, and the settings that get it.
SMALL = {
    32: "hidden_size d_model n_embd dim emb_dim embed_dim embedding_size word_embed_proj_dim "
    "intermediate_size ffn_dim d_ff d_inner hidden_dim encoder_ffn_dim decoder_ffn_dim image_size "
    "moe_intermediate_size shared_expert_intermediate_size intermediate_size_mlp "
    "output_hidden_size",
    2: "num_hidden_layers num_layers n_layer n_layers encoder_layers decoder_layers "
    "num_decoder_layers num_attention_heads num_key_value_heads n_head n_heads num_heads "
    "encoder_attention_heads decoder_attention_heads num_experts_per_tok "
    "num_conv_pos_embedding_groups",
    4: "num_experts num_local_experts n_routed_experts state_size",
    8: "rotary_dim num_conv_pos_embeddings",
    16: "head_dim d_kv",
    VOCABULARY: "vocab_size",
    1: "pad_token_id decoder_start_token_id",
}


def model_and_inputs(name: str) -> tuple[torch.nn.Module, dict[str, torch.Tensor]]:
    import transformers
    from transformers.models.auto import modeling_auto

    transformers.logging.set_verbosity_error()
    head = next(head for head, names in HEADS.items() if name in getattr(modeling_auto, names))
    sizes = _small_sizes(transformers.AutoConfig.for_model(name))
    config = transformers.AutoConfig.for_model(name, **sizes)
    make = getattr(transformers, head).from_config
    with torch.device("meta"):
        if make(copy.deepcopy(config)).num_parameters() > MAX_PARAMETERS:
            raise ValueError(f"{name} is still too large")
    inputs = _inputs(head, config)
    return make(config).eval(), inputs  # evaluation mode only turns dropout off


def _small_sizes(default: Any) -> dict[str, Any]:
    settings = vars(default)
    sizes = {
        key: size
        for size, keys in SMALL.items()
        for key in keys.split()
        if key in settings and (type(settings[key]) is int or key.endswith("_id"))
    }
    if default.is_encoder_decoder:  # T5's settings leave this to each checkpoint
        sizes["decoder_start_token_id"] = 1
    if hasattr(default, "block_types"):  # one of each kind, since the cache needs some attention
        sizes["block_types"] = list(dict.fromkeys(default.block_types))
    if hasattr(default, "conv_dim"):
        sizes["conv_dim"] = [8] * len(default.conv_dim)
    if isinstance(getattr(default, "depths", None), list | tuple):
        sizes["depths"] = [1] * len(default.depths)
        if hasattr(default, "num_heads"):
            sizes |= {"embed_dim": 24, "image_size": 224}
    return sizes


def _inputs(head: str, config: Any) -> dict[str, torch.Tensor]:
    tokens = torch.randint(4, VOCABULARY, (2, 8))
    if head == "AutoModelForImageClassification":
        side = getattr(config, "image_size", 64)
        return {"pixel_values": torch.randn(2, 3, side, side), "labels": torch.tensor([0, 1])}
    if head == "AutoModelForCTC":
        return {"input_values": torch.randn(2, 4000), "labels": tokens[:, :3]}
    mask = (torch.arange(8) < torch.tensor([[8], [6]])).long()
    return {"input_ids": tokens, "attention_mask": mask, "labels": tokens}
