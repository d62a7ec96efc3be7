"""What a GPU worker does to its modules. The checks need no GPU, so here they run on the CPU."""

import pytest
import torch
from torch import nn, tensor

from hetero.kernels import L1Cost, L1Penalty
from hetero.modules.calling import Invocation
from hetero.spec import ModuleSpec
from hetero.worker import gpu_modules
from hetero.worker.gpu_modules import prepare_for_gpu

CPU = torch.device("cpu")
LOGITS = torch.zeros(2, 3)


class Outer(nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def forward(self, *arguments, **keywords):
        return self.inner(*arguments, **keywords)


def prepared(module):
    outer = Outer(module)
    prepare_for_gpu([outer], CPU)
    return outer


@pytest.mark.parametrize(
    ("module", "good", "bad", "words"),
    [
        (nn.Embedding(10, 2), [tensor([0, 9])], [tensor([0, 10])], "id 10 .* from 0 to 9"),
        (nn.Embedding(10, 2), [tensor([], dtype=int)], [tensor([-1]).int()], "id -1 "),
        (nn.EmbeddingBag(4, 2), [tensor([[3, 3]])], [tensor([[3, 4]])], "id 4 "),
        *(
            (nn.EmbeddingBag(4, 2), [tensor([1, 2]), tensor([0, 2])], [tensor([1, 2]), bad], words)
            for bad, words in [
                (tensor([0, 3]), "offset 3 "),
                (tensor([1, 2]), "out of order"),
                (tensor([0, 2, 1]), "out of order"),
            ]
        ),
        (nn.CrossEntropyLoss(), [LOGITS, tensor([2, -100])], [LOGITS, tensor([2, 3])], "class 3 "),
        (nn.CrossEntropyLoss(), [LOGITS, LOGITS + 7], [LOGITS[0], tensor(3)], "class 3 "),
        (nn.NLLLoss(ignore_index=7), [LOGITS, tensor([7, 0])], [LOGITS, tensor([0, -100])], "-100"),
        (nn.MultiMarginLoss(), [LOGITS, tensor([2, 0])], [LOGITS, tensor([-1, 0])], "class -1 "),
        (
            nn.MultiLabelMarginLoss(),
            [LOGITS[0], tensor([2, -1, 0])],
            [LOGITS[0], tensor([3, -1, 0])],
            "class 3 ",
        ),
        (nn.BCELoss(), [LOGITS, LOGITS + 1], [LOGITS + 2, LOGITS], r"probability 2\.0 "),
        (nn.BCELoss(), [LOGITS, LOGITS], [LOGITS, LOGITS * torch.nan], "target nan "),
    ],
)
def test_what_would_trip_an_assert_is_refused_before_its_kernel(module, good, bad, words):
    expected, guarded = module(*good), prepared(module)
    assert torch.equal(guarded(*good), expected)
    with pytest.raises(IndexError, match=words):
        guarded(*bad)


def test_keywords_are_checked_and_wrong_arguments_are_left_to_torch():
    table = prepared(nn.Embedding(3, 2))
    with pytest.raises(IndexError, match="id 3 is out of range"):
        table(input=tensor([3]))
    with pytest.raises(TypeError, match=r"embedding\(\)"):
        table([1])
    assert torch.vmap(table)(tensor([[1], [2]])).shape == (2, 1, 2)


def test_a_subclass_with_its_own_forward_may_take_other_values():
    class Positions(nn.Embedding):
        def forward(self, ids):
            return super().forward(torch.arange(len(ids)))

    assert prepared(Positions(3, 2))(tensor([500, 600])).shape == (2, 2)


@pytest.mark.parametrize("is_training", [False, True])
@pytest.mark.parametrize("has_grad", [False, True])
def test_cudnn_is_off_only_within_an_rnn_whose_backward_it_would_refuse(is_training, has_grad):
    class Recurrent(nn.GRU):
        def forward(self, x):
            seen.append(torch.backends.cudnn.enabled)
            return super().forward(x)

    seen, module = [], prepared(Recurrent(2, 2)).train(is_training)
    with torch.set_grad_enabled(has_grad):
        module(torch.ones(3, 2))
        with pytest.raises(RuntimeError):
            module(torch.ones(3, 5))
    assert seen == [is_training or not has_grad] * 2 and torch.backends.cudnn.enabled


def test_an_rnns_weights_are_flattened(monkeypatch):
    module, flattened = nn.LSTM(2, 2), []
    monkeypatch.setattr(nn.RNNBase, "flatten_parameters", lambda self: flattened.append(self))
    prepared(module)
    assert flattened == [module]


@pytest.mark.parametrize(("inner", "loads"), [(nn.ReLU(), 0), (L1Penalty(1), 0), (L1Cost(), 1)])
def test_only_a_worker_with_an_l1_cost_loads_the_kernel(monkeypatch, inner, loads):
    loaded = []
    monkeypatch.setattr(gpu_modules, "load_kernel", loaded.append)
    prepare_for_gpu([Outer(inner)], torch.device("cuda", 0))
    assert len(loaded) == loads


@pytest.mark.filterwarnings("ignore:`torch.jit")
@pytest.mark.parametrize("convert", [torch.jit.script, lambda m: torch.jit.trace(m, LOGITS)])
def test_torchscript_is_left_as_it_is(convert):
    plain = nn.Sequential(nn.Linear(3, 2), nn.ReLU())
    assert torch.equal(prepared(convert(plain))(LOGITS), plain(LOGITS))


def test_cpu_tensors_from_a_module_on_the_same_worker_are_moved_to_its_device():
    spec = ModuleSpec(name="m", type="Identity", inputs=["tokens", "ids"], cast_in=False)
    invocation = Invocation(spec, torch.float32, torch.device("meta"))
    tokens, ids = invocation.call(lambda *given: given, [{"ids": tensor([1])}, tensor([2])])
    assert tokens["ids"].is_meta and ids.is_meta and ids.dtype is torch.int64


def test_generation_checks_the_prompt_and_not_the_ids_that_the_model_made(monkeypatch):
    transformers = pytest.importorskip("transformers")
    config = transformers.GPT2Config(vocab_size=9, n_embd=4, n_layer=1, n_head=1)
    model, options = transformers.GPT2LMHeadModel(config).eval(), {"max_new_tokens": 6}
    expected, checked, check_ids = (
        model.generate(tensor([[1, 2]]), **options),
        [],
        gpu_modules.check_ids,
    )
    prepared(model)
    with pytest.raises(IndexError, match="id 9 is out of range"):
        model.generate(tensor([[1, 9]]), **options)
    monkeypatch.setattr(
        gpu_modules, "check_ids", lambda ids, *more: checked.append(ids) or check_ids(ids, *more)
    )
    assert torch.equal(model.generate(tensor([[1, 2]]), **options), expected)
    assert [ids.tolist() for ids in checked] == [[[1, 2]], [[0, 1]]]  # and its positions
    with pytest.raises(IndexError, match="id 9 is out of range"):
        model(tensor([[9]]))
