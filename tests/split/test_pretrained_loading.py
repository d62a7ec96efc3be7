"""What `hf.Model` makes of a checkpoint, and in which type, beside transformers' own loading."""

import json
import warnings

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch import nn
from torch.testing import assert_close

import hetero
from hetero.errors import SpecError
from hetero.modules import build, resolve
from hetero.spec import ModuleSpec

transformers = pytest.importorskip("transformers")

IDS = torch.arange(40).remainder(17)[None]
SIZES = {"vocab_size": 20, "hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
CLASSIFY = {"task": "sequence-classification", "num_labels": 3}


def bert(kind="BertForMaskedLM"):
    return getattr(transformers, kind)(transformers.BertConfig(**SIZES, num_hidden_layers=2))


def llama():
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(**SIZES, num_hidden_layers=1))


def t5():
    config = transformers.T5Config(vocab_size=20, d_model=8, d_kv=4, d_ff=8, num_layers=1)
    return transformers.T5ForConditionalGeneration(config)


def built(folder, dtype="float32", factory=None, **args):
    spec = ModuleSpec(name="m", type="hf.Model", args={"name": str(folder), **args})
    return build(spec, factory or resolve(spec), seed=0, dtype=dtype)


def rewrite(folder, rename):
    """A key that `rename` gives no name is dropped."""
    path = folder / "model.safetensors"
    weights = {rename(key): each.clone() for key, each in load_file(path).items() if rename(key)}
    save_file(weights, path, {"format": "pt"})


def edit_config(folder, **changes):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def weights(model):
    return {**dict(model.named_parameters()), **dict(model.named_buffers())}


@pytest.mark.parametrize("args", [{}, CLASSIFY, {"task": "base"}], ids=str)
@pytest.mark.parametrize(
    ("rename", "message"),
    [
        (lambda key: f"_orig_mod.{key}", r"has '_orig_mod\.bert\..*not a compiled or wrapped"),
        (lambda key: f"module.{key}", r"has 'module\.bert\..*not a compiled or wrapped"),
        (lambda key: key.replace("query", "q"), r"lacks '.*query\.weight' and 3 more.*other names"),
        (lambda key: "layer.1" not in key and key, r"lacks '.*layer\.1\..*save the whole model"),
    ],
)
def test_a_base_that_the_checkpoint_leaves_random_is_refused(tmp_path, rename, message, args):
    bert().save_pretrained(tmp_path)
    rewrite(tmp_path, rename)
    with pytest.raises(SpecError, match=message):
        built(tmp_path, **args)


@pytest.mark.parametrize("args", [{}, CLASSIFY], ids=str)
@pytest.mark.parametrize("change", [{"intermediate_size": 8}, {"vocab_size": 30}], ids=str)
def test_other_sizes_are_refused_outside_the_head(tmp_path, args, change):
    bert().save_pretrained(tmp_path)
    edit_config(tmp_path, **change)
    with pytest.raises(SpecError, match=r"has 'bert\..*with shape \[\d+, 16\], but the model need"):
        built(tmp_path, **args)


def test_a_pooler_must_be_there_if_the_saved_class_uses_it(tmp_path):
    bert("BertForSequenceClassification").save_pretrained(tmp_path)
    rewrite(tmp_path, lambda key: "pooler" not in key and key)
    with pytest.raises(SpecError, match=r"lacks 'bert\.pooler"):
        built(tmp_path)


def test_a_submodule_needs_only_its_own_weights(tmp_path):
    saved = bert().eval()
    saved.save_pretrained(tmp_path)
    rewrite(tmp_path, lambda key: "layer.1" not in key and key)
    assert_close(built(tmp_path, submodule="bert.embeddings")(IDS), saved.bert.embeddings(IDS))
    with pytest.raises(SpecError, match=r"lacks 'bert\.encoder\.layer\.1"):
        built(tmp_path, submodule="bert.encoder.layer")


def test_a_head_is_told_from_a_base_whose_parts_the_class_holds_itself(tmp_path):
    saved = t5()
    saved.save_pretrained(tmp_path)
    assert_close(
        built(tmp_path, task="question-answering").model.shared.weight, saved.shared.weight
    )
    rewrite(tmp_path, lambda key: not key.startswith("decoder") and key)
    with pytest.raises(SpecError, match=r"lacks 'decoder\."):
        built(tmp_path, task="question-answering")


def test_a_pointer_in_the_place_of_the_weights_is_named(tmp_path):
    bert().save_pretrained(tmp_path)
    (tmp_path / "model.safetensors").write_text("version https://git-lfs.github.com/spec/v1\n")
    with pytest.raises(SpecError, match=r"model\.safetensors is a Git LFS pointer"):
        built(tmp_path)


def test_the_caller_is_warned_of_new_and_of_unused_weights(tmp_path, ray_cluster):
    saved = bert().eval()
    for name in ("whole", "cut"):
        saved.save_pretrained(tmp_path / name)
    path, stale = tmp_path / "cut/model.safetensors", {"bert.encoder.layer.1.mask": torch.ones(1)}
    save_file({key: each.clone() for key, each in load_file(path).items()} | stale, path)
    whole, cut = {"name": str(tmp_path / "whole")}, {"name": str(tmp_path / "cut")}
    modules = [
        {"name": name, "type": "hf.Model", "args": args, "inputs": ["ids"]}
        for name, args in {"same": whole, "new": whole | CLASSIFY, "cut": cut}.items()
    ]
    outputs = ["same.logits", "new.logits", "cut.logits"]
    spec = {"inputs": {"ids": {"dtype": "int64"}}, "modules": modules, "outputs": outputs}
    with warnings.catch_warnings(record=True) as caught, hetero.Pipeline(spec) as pipeline:
        assert_close(pipeline(ids=IDS)["same.logits"], saved(IDS).logits)
    new, unused = [str(each.message) for each in caught if "module '" in str(each.message)]
    assert "module 'new' starts with random values for 'bert.pooler.dense.weight'" in new
    assert "'classifier.bias'" in new
    assert "module 'cut' has no place for 'bert.encoder.layer.1." in unused


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@pytest.mark.parametrize("make", [llama, t5])
def test_the_types_are_those_of_transformers_own_loading(tmp_path, make, dtype):
    saved = make()
    saved.save_pretrained(tmp_path)
    expected = weights(type(saved).from_pretrained(tmp_path, dtype=getattr(torch, dtype)))
    assert_close(weights(built(tmp_path, dtype).model), expected, rtol=0, atol=0)
    wrapped = built(tmp_path, dtype, lambda name: nn.Sequential(saved, nn.Linear(1, 1)))
    assert_close(weights(wrapped[0]), expected, rtol=0, atol=0)
    assert wrapped[1].weight.dtype is getattr(torch, dtype)


def test_a_remote_model_computes_as_one_that_was_loaded_in_its_type(tmp_path, ray_cluster):
    saved = llama().eval()
    saved.save_pretrained(tmp_path)
    expected = type(saved).from_pretrained(tmp_path, dtype=torch.bfloat16)
    remote = hetero.remote(saved, "cpu", torch.bfloat16)
    assert remote.model.rotary_emb.inv_freq.dtype is torch.float32
    assert_close(remote(IDS).logits.bfloat16(), expected(IDS).logits)
    remote.close()


@pytest.mark.parametrize("dtype", ["bfloat16", "float64"])
def test_a_seed_gives_the_same_new_head_in_every_type(tmp_path, dtype):
    bert().save_pretrained(tmp_path)
    head = built(tmp_path, **CLASSIFY).model.classifier.weight
    found = built(tmp_path, dtype, **CLASSIFY).model.classifier.weight
    assert_close(found, head.to(getattr(torch, dtype)), rtol=0, atol=0)


def test_the_type_is_no_argument(tmp_path):
    with pytest.raises(SpecError, match="move dtype out of args"):
        spec = ModuleSpec(name="m", type="hf.Model", args={"name": "x", "dtype": "float16"})
        build(spec, resolve(spec), seed=0, dtype="float32")
