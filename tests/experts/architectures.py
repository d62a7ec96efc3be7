"""A tiny model of each causal mixture-of-experts architecture that transformers has."""

import re
from pathlib import Path

import torch
import transformers
from transformers.models.auto.configuration_auto import model_type_to_module_name
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

WORDS = 64
# By a pattern for the names of a config's numbers. The first that matches decides.
SIZES = {
    r".*vocab_size(_per_layer_input)?": WORDS,
    r"hidden_size|d_model": 32,
    r"num_hidden_layers|n_layers|num_layers|max_window_layers": 2,
    r".*(intermediate_size|ffn_hidden_size)(_mlp)?|router_hidden_size": 24,
    r"num_experts_per_tok(en)?|moe_k|moe_topk|top_k_experts": 2,
    r"(moe_)?num_(local_)?experts|n_routed_experts": 8,
    r"zero_expert_num|n_group|num_expert_group|n_groups|o_groups": 2,
    r"topk_group|first_k_dense_replace|num_dense_layers": 1,
    r"mamba_n(um)?_heads": 8,
    r".*(attention|key_value|key|value|index_n|num)_heads|n_heads": 2,
    r"qk_(rope|nope)_head_dim|mamba_d_head|mamba_head_dim|rotary_dim": 8,
    r".*head_dim|kv_channels|.*_rank|hc_lowrank|ple_embed_dim|hidden_size_per_layer_input": 16,
    r"mamba_d_state|ssm_state_size|.*chunk_size": 8,
    r"ngram_vocab_size_base|max_position_embeddings|max_seq_len": 128,
    r"(pad|bos|eos)_token_id": 1,
}
HYBRID = {"layer_types": ["linear_attention", "full_attention"]}
ROTARY_PART = {"head_dim": 8}
INDEXER = {
    "indexer_n_heads": 2,
    "indexer_kv_heads": 1,
    "indexer_head_dim": 16,
    "indexer_budget": 8,
    "indexer_compress_ratio": 2,
}
GEMMA = {
    "enable_moe_block": True,
    "num_experts": 8,
    "top_k_experts": 2,
    "moe_intermediate_size": 24,
    "global_head_dim": 16,
}
OWN_SETTINGS = {
    "AXK1ForCausalLM": ROTARY_PART,
    "BailingHybridForCausalLM": HYBRID,
    "BeamForCausalLM": {"mlp_layer_types": ["dense", "sparse"]},
    "DbrxForCausalLM": {
        "attn_config": {"kv_n_heads": 2, "rope_theta": 1e4, "clip_qkv": 8},
        "ffn_config": {"hidden_size": 32, "ffn_hidden_size": 32, "moe_top_k": 2},
    },
    "DeepseekV2ForCausalLM": {"num_experts_per_tok": 2},
    "DeepseekV3ForCausalLM": ROTARY_PART,
    "DogeForCausalLM": {"is_moe": True, "num_experts": 16},
    "Dots1ForCausalLM": {"n_routed_experts": 8, "n_shared_experts": 1, "num_experts_per_tok": 2},
    "FlintForCausalLM": {"mlp_only_layers": [0]},
    "Gemma4ForCausalLM": GEMMA,
    "GraniteMoeHybridForCausalLM": HYBRID,
    "HunYuanMoEV1ForCausalLM": {"head_dim": 16, "moe_topk": 2},
    "JambaForCausalLM": {"attn_layer_offset": 1},
    "KimiLinearForCausalLM": HYBRID,
    "Kolibri1_1ForCausalLM": {"index_num_heads": 1, "mlp_only_layers": [0]},
    "Lfm2MoeForCausalLM": {"layer_types": ["conv", "full_attention"]},
    "LongcatFlashForCausalLM": ROTARY_PART,
    "MiMoV2FlashForCausalLM": {"num_key_value_heads": 1},
    "Qwen3NextForCausalLM": HYBRID,
    "Qwen3_5MoeForCausalLM": HYBRID,
    "Qwen4ExpForCausalLM": HYBRID | INDEXER,
    "Qwen4MoeForCausalLM": HYBRID,
    "ZayaForCausalLM": {"num_experts_per_tok": 1},
}
# Those whose experts have another name.
KEYS = {"DogeForCausalLM": "*.mlp", "JetMoeForCausalLM": "*.mlp"}


def _has_experts(model_type):
    folder = Path(transformers.__file__).parent / "models" / model_type_to_module_name(model_type)
    sources = (path.read_text() for path in folder.glob("modeling_*.py"))
    return any(re.search(r"^class \w*(Experts|Moe|MoE)\w*\(", text, re.M) for text in sources)


ARCHITECTURES = sorted(
    {
        kind
        for name, kind in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.items()
        if kind.endswith("ForCausalLM") and _has_experts(name)  # else it wraps one that does
    }
)


def tiny(architecture, **own):
    model_class = getattr(transformers, architecture)
    usual = model_class.config_class()
    sizes = {}
    for key, value in vars(usual).items():
        size = next((size for name, size in SIZES.items() if re.fullmatch(name, key)), None)
        if size is not None and type(value) is int and not key.startswith("qk_head"):
            sizes[key] = size
    torch.manual_seed(0)
    model = model_class(type(usual)(**sizes | OWN_SETTINGS.get(architecture, {}) | own)).eval()
    with torch.no_grad():
        for weight in model.parameters():  # so that no router, bias or gate is at zero
            weight.add_(torch.randn_like(weight), alpha=0.1)
    return model
