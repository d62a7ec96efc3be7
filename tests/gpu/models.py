"""Real architectures with random weights: Hugging Face's, or plain torch's if it is missing."""

from importlib.util import find_spec
from types import SimpleNamespace

import torch
from torch import nn

HAS_TRANSFORMERS = find_spec("transformers") is not None
WORDS, WIDTH, CLASSES = 1000, 128, 3


class PlainTransformer(nn.Module):
    def __init__(self, outputs, per_token):
        super().__init__()
        self.words = nn.Embedding(WORDS, WIDTH)
        self.blocks = nn.Sequential(
            *(nn.TransformerEncoderLayer(WIDTH, 4, 256, 0.0, batch_first=True) for _ in range(2))
        )
        self.head, self.per_token = nn.Linear(WIDTH, outputs), per_token

    def forward(self, input_ids):
        hidden = self.blocks(self.words(input_ids))
        return {"logits": self.head(hidden if self.per_token else hidden[:, 0])}


def classifier(folder):
    """BERT: the plain model, its entry in a spec, and its weights' prefix in the pipeline."""
    torch.manual_seed(0)
    if not HAS_TRANSFORMERS:
        args = {"outputs": CLASSES, "per_token": False}
        entry = {"type": f"{__name__}:PlainTransformer", "args": args}
        return SimpleNamespace(plain=PlainTransformer(**args).eval(), entry=entry, prefix="model.")
    from transformers import BertConfig, BertForSequenceClassification

    sizes = {"hidden_size": WIDTH, "intermediate_size": 256, "num_attention_heads": 4}
    no_dropout = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
    plain = BertForSequenceClassification(
        BertConfig(vocab_size=WORDS, num_hidden_layers=2, num_labels=CLASSES, **sizes, **no_dropout)
    )
    plain.save_pretrained(folder)
    entry = {"type": "hf.Model", "args": {"name": str(folder)}}
    return SimpleNamespace(plain=plain.eval(), entry=entry, prefix="model.model.")


def language_model():
    """Llama, and the name of its blocks."""
    torch.manual_seed(0)
    if not HAS_TRANSFORMERS:
        return PlainTransformer(WORDS, per_token=True).eval(), "blocks"
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"hidden_size": WIDTH, "intermediate_size": 256, "num_attention_heads": 4}
    config = LlamaConfig(vocab_size=WORDS, num_hidden_layers=2, **sizes)
    return LlamaForCausalLM(config).eval(), "model.layers"


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm = nn.LSTM(4, 8, num_layers=2, dropout=0.5)

    def forward(self, packed):
        return self.lstm(packed)[0]


class Layout(nn.LSTM):
    def forward(self):
        """Whether its weights lie in one block, without which cuDNN warns."""
        return len({each.untyped_storage().data_ptr() for each in self.parameters()}) == 1


class Unruly(nn.Module):
    """A linear layer that does what its second input orders. On a CPU it pretends."""

    TRIP_ASSERT, BE_GREEDY, BE_INSATIABLE = 1001, 1002, 1003
    ROWS_THAT_FIT = 12

    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(4, 4)

    def forward(self, x, order):
        orders = order.tolist()
        if self.TRIP_ASSERT in orders:
            _trip_assert(x.device)
        if self.BE_INSATIABLE in orders or (
            self.BE_GREEDY in orders and len(x) > self.ROWS_THAT_FIT
        ):
            _exhaust_memory(x.device)
        return self.linear(x)


class Facts(nn.Module):
    def forward(self, x):
        return {
            "precision": torch.get_float32_matmul_precision(),
            "deterministic": torch.backends.cudnn.deterministic,
            "cached bytes": torch.cuda.memory_reserved() if x.is_cuda else 0,
        }


def _trip_assert(device):
    if device.type == "cuda":
        torch.zeros(1, device=device)[torch.tensor([5], device=device)].item()
    from hetero.worker.context import WorkerContext

    def fail(*_):
        raise RuntimeError("CUDA error: device-side assert triggered")

    WorkerContext.synchronize = fail


def _exhaust_memory(device):
    if device.type == "cuda":
        total = torch.cuda.get_device_properties(device).total_memory
        return [torch.empty(size, dtype=torch.uint8, device=device) for size in (2**30, total)]
    raise torch.OutOfMemoryError(
        "CUDA out of memory. Tried to allocate 80.00 GiB. GPU 0 has a total capacity of 79.19 GiB "
        "of which 77.50 GiB is free. Including non-PyTorch memory, this process has 1.68 GiB."
    )
