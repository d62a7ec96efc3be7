"""Continuous batching, against `generate` on the card, or on a CPU."""

import pytest
import torch

import hetero

pytest.importorskip("transformers", minversion="5.27")

from tests.experts.architectures import WORDS, tiny


@pytest.mark.parametrize("device_map", [None, {"*.experts": "host"}], ids=["whole", "host"])
def test_prompts_that_join_one_by_one_get_their_own_tokens(
    ray_cluster, device, tmp_path, device_map
):
    plain = tiny("GraniteMoeForCausalLM").eval()
    plain.save_pretrained(tmp_path)
    options = {"max_new_tokens": 12, "min_new_tokens": 12}
    module = {
        "name": "new",
        "type": "hf.Generate",
        "args": {"name": str(tmp_path), "cache_tokens": 128, **options},  # room for four
        "device": device,
        "device_map": device_map,
    }
    spec = {"inputs": {"ids": {"dtype": "int64", "shape": [-1, -1]}}, "modules": [module]}
    draws = torch.Generator().manual_seed(0)
    prompts = [torch.randint(3, WORDS, (1, length), generator=draws) for length in range(1, 10)]
    with hetero.Pipeline(spec) as pipeline:
        assert [cache.tokens for cache in pipeline.plan.caches] == [128]
        futures = [pipeline.submit({"ids": prompt}) for prompt in prompts * 2]
        for future in futures[len(prompts) :: 2]:
            future.cancel()
        for prompt, future in zip(prompts, futures, strict=False):
            ids = prompt.to(device)
            made = plain.to(device).generate(ids, attention_mask=torch.ones_like(ids), **options)
            assert future.result()["new"].tolist() == made[:, -12:].tolist()
