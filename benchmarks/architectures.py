"""Transformers' architectures, shrunk until each runs in a moment. `any_model.py` profiles them."""

import torch
import transformers

WORDS, WIDTH, HEADS, LAYERS = 320, 64, 4, 2

# By head. The first list of each was used to find faults, and the second only to count them.
KINDS = {
    "AutoModelForCausalLM": (
        "llama gpt2 mistral mixtral qwen3_moe gemma2 phi3 falcon bloom opt gpt_neox mamba mamba2 rwkv jamba "
        "deepseek_v3 gpt_oss recurrent_gemma qwen3_next xlnet reformer",
        "qwen2 qwen3 qwen2_moe gemma gemma3_text phi gptj gpt_neo gpt_bigcode codegen mpt olmo2 olmoe cohere "
        "starcoder2 stablelm granitemoe falcon_mamba lfm2 xglm ctrl",
    ),
    "AutoModelForMaskedLM": (
        "bert deberta-v2 longformer fnet modernbert funnel",
        "roberta albert electra distilbert mpnet roformer convbert big_bird nystromformer squeezebert",
    ),
    "AutoModelForSeq2SeqLM": ("t5 bart switch_transformers", "mt5 pegasus m2m_100 longt5"),
    "AutoModelForImageClassification": (
        "vit swin resnet convnext mobilenet_v2 segformer",
        "ijepa beit dinov2 swinv2 regnet poolformer mobilenet_v1 convnextv2",
    ),
    "AutoModelForCTC": ("wav2vec2 wavlm", "hubert data2vec-audio wav2vec2-conformer"),
    "AutoModelForSpeechSeq2Seq": ("whisper", "speech_to_text"),
}

_SIZES = {
    WORDS: "vocab_size",
    WIDTH: "hidden_size d_model n_embd dim embedding_size word_embed_proj_dim attention_hidden_size lru_width "
    "output_hidden_size",
    2 * WIDTH: "intermediate_size d_ff d_inner dff ffn_dim hidden_dim encoder_ffn_dim decoder_ffn_dim conv_channels "
    "feed_forward_size moe_intermediate_size shared_expert_intermediate_size block_ff_dim",
    HEADS: "num_attention_heads n_head n_heads num_heads attention_heads encoder_attention_heads "
    "decoder_attention_heads num_local_experts num_experts n_routed_experts linear_num_value_heads "
    "num_conv_pos_embedding_groups",
    WIDTH // HEADS: "head_dim d_kv d_head attention_head_size linear_key_head_dim linear_value_head_dim kv_lora_rank "
    "q_lora_rank qk_nope_head_dim v_head_dim state_size num_conv_pos_embeddings num_mel_bins input_feat_per_channel",
    LAYERS: "num_hidden_layers n_layer n_layers num_layers encoder_layers decoder_layers num_decoder_layers "
    "num_key_value_heads num_experts_per_tok linear_num_key_heads attn_layer_period full_attention_interval",
    8: "rotary_dim attention_window qk_rope_head_dim chunk_size",
    1: "n_group topk_group n_groups first_k_dense_replace attn_layer_offset pad_token_id bos_token_id eos_token_id "
    "decoder_start_token_id num_sparse_encoder_layers num_sparse_decoder_layers",
    0: "layerdrop mask_time_prob",
}
_STAGES = {"depths": [1, 1, 1, 1], "hidden_sizes": [16, 32, 48, 64]}
_OWN = {
    "mamba2": {"num_heads": 8},
    "deepseek_v3": {"num_key_value_heads": HEADS, "head_dim": 8},
    "recurrent_gemma": {"num_hidden_layers": 3},
    "reformer": {
        "is_decoder": True,
        "attn_layers": ["local", "lsh"],
        "axial_pos_shape": [4, 8],
        "axial_pos_embds_dim": [32, 32],
        "num_buckets": 4,
        "local_attn_chunk_length": 8,
        "lsh_attn_chunk_length": 8,
    },
    "qwen3_next": {"layer_types": ["linear_attention", "full_attention"]},
    **{name: {"decoder_start_token_id": 1} for name in ("t5", "longt5", "switch_transformers")},
    "gpt_neo": {"attention_types": [[["global", "local"], 1]]},
    "funnel": {"block_sizes": [1, 1]},
    "whisper": {"max_source_positions": 32},
    "swin": {"embed_dim": 12, "depths": [2, 2], "num_heads": [2, 4], "window_size": 4},
    "swinv2": {"embed_dim": 12, "depths": [2, 2], "num_heads": [2, 4], "window_size": 4},
    "segformer": {**_STAGES, "num_attention_heads": [1, 2, 4, 4]},
    "regnet": {**_STAGES, "groups_width": 8},
    **dict.fromkeys(("resnet", "convnext", "convnextv2", "poolformer"), _STAGES),
    **{name: {"depth_multiplier": 0.25, "initializer_range": 0.4} for name in ("mobilenet_v1", "mobilenet_v2")},
}


def names(*, held_out):
    return [name for lists in KINDS.values() for name in lists[held_out].split()]


def _head(name):
    return next(head for head, lists in KINDS.items() if name in " ".join(lists).split())


def model(name):
    defaults = transformers.AutoConfig.for_model(name).to_dict()
    sizes = {key: size for size, keys in _SIZES.items() for key in keys.split()} | {"image_size": 64}
    if "conv_dim" in defaults:
        sizes["conv_dim"] = [32] * len(defaults["conv_dim"])
    options = {key: size for key, size in sizes.items() if key in defaults} | _OWN.get(name, {})
    torch.manual_seed(0)
    return getattr(transformers, _head(name)).from_config(transformers.AutoConfig.for_model(name, **options))


def inputs(name):
    """The keyword arguments of a call. They include labels, so the model computes its own loss."""
    head, ids = _head(name), torch.randint(4, WORDS, (2, 32))
    if "Image" in head:
        return {"pixel_values": torch.randn(4, 3, 64, 64), "labels": torch.arange(4) % 2}
    if "CTC" in head:
        return {"input_values": torch.randn(2, 8000), "labels": ids[:, :6]}
    if "Speech" in head:
        return {"input_features": torch.randn((2, 16, 64) if name == "whisper" else (2, 64, 16)), "labels": ids}
    return {"input_ids": ids, "labels": ids.clone()}
