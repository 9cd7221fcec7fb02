"""Tiny models of transformers' families, with layers that are whole 128x128 blocks where the family allows it."""

import torch
import transformers

_LARGEST = 30_000_000  # parameters
# Tokens visit every expert and attend to every key, so that rounding changes no choice.
_FIELDS_BY_VALUE = {
    1: "n_group topk_group n_groups mamba_n_groups first_k_dense_replace n_shared_experts attn_layer_offset "
    "expert_layer_offset depth",
    2: "num_hidden_layers n_layer n_layers num_layers decoder_layers encoder_layers num_attention_heads n_head n_heads "
    "num_key_value_heads decoder_attention_heads encoder_attention_heads num_experts num_local_experts "
    "n_routed_experts moe_num_experts num_experts_per_tok num_experts_per_token moe_k moe_topk top_k_experts "
    "linear_num_key_heads linear_num_value_heads linear_num_heads index_n_heads attn_layer_period o_groups",
    4: "num_heads mamba_n_heads mamba_num_heads n_mamba_heads",
    16: "mamba_chunk_size chunk_size mamba_d_state ssm_state_size state_size index_topk",
    32: "rotary_dim qk_rope_head_dim qk_nope_head_dim",
    64: "head_dim v_head_dim mamba_d_head mamba_head_dim linear_key_head_dim linear_value_head_dim global_head_dim",
    128: "vocab_size vocab_size_per_layer_input hidden_size d_model n_embd emb_dim embed_dim embedding_size "
    "word_embed_proj_dim out_hidden_size moe_intermediate_size shared_expert_intermediate_size "
    "shared_intermediate_size expert_ffn_hidden_size q_lora_rank kv_lora_rank o_lora_rank lru_width",
    256: "intermediate_size intermediate_size_mlp ffn_dim ffn_hidden_size decoder_ffn_dim encoder_ffn_dim d_inner dff "
    "mamba_d_ssm max_position_embeddings",
}
_SIZES = {name: value for value, names in _FIELDS_BY_VALUE.items() for name in names.split()}
_LAYERS = {"num_hidden_layers": 3, "layers_block_type": ["mamba", "hybrid", "hybrid"]}
_SPECIAL = {
    "bailing_hybrid": {"n_group": 1, "topk_group": 1},
    "cpmant": {"init_std": 0.02},
    "dbrx": {"attn_config": {"rope_theta": 1e4, "clip_qkv": 8.0}, "ffn_config": {"ffn_hidden_size": 128}},
    "gemma3n_text": {"num_kv_shared_layers": 0, "intermediate_size": 256},
    "gpt_neo": {"attention_types": [[["global", "local"], 1]]},
    "kolibri1_1": {"index_num_heads": 2},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"], "num_dense_layers": 1},
    "longcat_flash": {"head_dim": 32},
    "reformer": {"is_decoder": True, "axial_pos_embds": False},
    "xmod": {"default_language": "en_XX"},
    "zamba": _LAYERS,
    "zamba2": _LAYERS,
    "zaya": {"num_experts_per_tok": 1},
}


def tiny(family, kind=transformers.AutoModelForCausalLM, **changes):
    """In BF16. Raises whatever the family does if these sizes do not suit it."""
    config_class = transformers.CONFIG_MAPPING[family]
    config = config_class(**_shrunk(config_class()) | _SPECIAL.get(family, {}) | changes)
    with torch.device("meta"):
        size = kind.from_config(config).num_parameters()
    if size > _LARGEST:
        raise ValueError(f"{family} still has {size} parameters")
    torch.manual_seed(0)
    return kind.from_config(config, dtype=torch.bfloat16).eval()


def _shrunk(config):
    changes = {}
    for name, value in vars(config).items():
        if isinstance(value, transformers.PretrainedConfig):
            changes[name] = type(value)(**_shrunk(value)).to_dict()
        elif name in _SIZES and not isinstance(value, list | tuple):
            changes[name] = _SIZES[name]
        elif name in ("pad_token_id", "bos_token_id", "eos_token_id") and value is not None:
            changes[name] = 1
    if "qk_rope_head_dim" in changes:
        changes.pop("head_dim", None)
    layer_types = list(dict.fromkeys(vars(config).get("layer_types") or ()))
    if len(layer_types) == 2 and "num_hidden_layers" in changes:  # one of each
        changes["layer_types"] = layer_types
    return changes
