"""Granite under llama.cpp's own `llama-bench`. Converting it needs the package `gguf`."""

import json
import os
import subprocess
import tempfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import torch


def seconds_of_a_token(model: Any, programs: Path, tokens: int) -> Iterator[tuple[str, float]]:
    """For each type of weights. Without the instructions for it, its bfloat16 is much slower."""
    run = partial(subprocess.run, check=True, capture_output=True, timeout=120)
    flags = f"-p 0 -n {tokens} -r 3 -t {len(os.sched_getaffinity(0))} -o json".split()
    with tempfile.TemporaryDirectory() as folder:
        _convert(model, whole := f"{folder}/whole.gguf")
        for kind in ("F16", "Q8_0"):
            run([programs / "llama-quantize", whole, file := f"{folder}/{kind}.gguf", kind])
            (result,) = json.loads(run([programs / "llama-bench", "-m", file, *flags]).stdout)
            yield kind, 1 / result["avg_ts"]


def _convert(model: Any, file: str) -> None:
    """Without its tokenizer, since the benchmark draws ids at random."""
    import gguf

    config, writer = model.config, gguf.GGUFWriter(file, "granitemoe")
    writer.add_tokenizer_model("none")
    writer.add_vocab_size(config.vocab_size)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_rope_freq_base(config.rope_parameters["rope_theta"])
    writer.add_expert_count(config.num_local_experts)
    writer.add_expert_used_count(config.num_experts_per_tok)
    writer.add_attention_scale(config.attention_multiplier)
    writer.add_embedding_scale(config.embedding_multiplier)
    writer.add_residual_scale(config.residual_multiplier)
    writer.add_logit_scale(config.logits_scaling)
    for name, weight in _weights(model.model).items():
        weight = weight.detach().cpu().contiguous()
        if weight.ndim == 1 or name.endswith("gate_inp"):
            writer.add_tensor(f"{name}.weight", weight.float().numpy())
        else:
            raw, kind = weight.view(torch.uint8).numpy(), gguf.GGMLQuantizationType.BF16
            writer.add_tensor(f"{name}.weight", raw, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def _weights(model: Any) -> dict[str, torch.Tensor]:
    weights = {"token_embd": model.embed_tokens.weight, "output_norm": model.norm.weight}
    for number, layer in enumerate(model.layers):
        attention, mixture = layer.self_attn, layer.block_sparse_moe
        gate, up = mixture.experts.gate_up_proj.chunk(2, 1)
        own = {
            "attn_norm": layer.input_layernorm.weight,
            "attn_q": _in_pairs(attention.q_proj.weight, attention.head_dim),
            "attn_k": _in_pairs(attention.k_proj.weight, attention.head_dim),
            "attn_v": attention.v_proj.weight,
            "attn_output": attention.o_proj.weight,
            "ffn_norm": layer.post_attention_layernorm.weight,
            "ffn_gate_inp": mixture.router.weight,
            "ffn_gate_exps": gate,
            "ffn_up_exps": up,
            "ffn_down_exps": mixture.experts.down_proj,
        }
        weights |= {f"blk.{number}.{name}": weight for name, weight in own.items()}
    return weights


def _in_pairs(weight: torch.Tensor, head_size: int) -> torch.Tensor:
    """llama.cpp rotates neighbouring values, and transformers the two halves of a head."""
    return weight.unflatten(0, (-1, 2, head_size // 2)).transpose(1, 2).flatten(0, 2)
