"""A model on torch, ONNX Runtime or OpenVINO, in each of the settings that may be the fastest.

sentence-transformers reaches the last two through Optimum. Here its steps are taken directly:
 tokenize, run the exported model, pool and normalize.
"""

import io
import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import torch
import transformers
from torch import Tensor, nn

CORES = len(os.sched_getaffinity(0))
HAS_BFLOAT16 = any(flag in Path("/proc/cpuinfo").read_text() for flag in ("_bf16", " bf16"))
sys.modules.setdefault("openvino_telemetry", None)  # OpenVINO then reports to nobody

Compute = Callable[[list[Any]], Tensor]
"""From texts, or pictures' files, to a row for each."""


class Model(NamedTuple):
    title: str
    name: str
    auto_class: str
    max_length: int | None  # None for pictures


MODELS = {
    "minilm": Model("MiniLM", "sentence-transformers/all-MiniLM-L6-v2", "AutoModel", 256),
    "distilbert": Model(
        "DistilBERT",
        "distilbert/distilbert-base-uncased-finetuned-sst-2-english",
        "AutoModelForSequenceClassification",
        512,
    ),
    "resnet": Model("ResNet-50", "microsoft/resnet-50", "AutoModelForImageClassification", None),
}
_HALF = ["bfloat16"] if HAS_BFLOAT16 else []
PRECISIONS = {
    "torch": ["float32", *_HALF],
    "onnxruntime": ["float32", "fused", "int8"],
    "openvino": ["float32", *_HALF],
}


class Setting(NamedTuple):
    engine: str
    precision: str
    copies: int  # which divide the cores
    batch: int

    def __str__(self) -> str:
        threads = CORES // self.copies
        return f"{self.precision}, {self.copies} × {threads} threads, batches of {self.batch}"


class _Network(nn.Module):
    def __init__(self, model: Model) -> None:
        super().__init__()
        self.model = getattr(transformers, model.auto_class).from_pretrained(model.name)
        self._pools = model.auto_class == "AutoModel"

    def forward(self, first: Tensor, mask: Tensor | None = None) -> Tensor:
        if mask is None:
            return self.model(first.to(self.model.dtype))[0].float()
        result = self.model(first, attention_mask=mask)[0].float()
        if self._pools:
            return nn.functional.normalize((result * mask[..., None]).sum(1))
        return result


def _preparing(model: Model) -> Callable[[list[Any]], tuple[Tensor, ...]]:
    if model.max_length is None:
        from PIL import Image

        processor = transformers.AutoProcessor.from_pretrained(model.name)

        def decode(files: list[bytes]) -> tuple[Tensor, ...]:
            pictures = [Image.open(io.BytesIO(file)).convert("RGB") for file in files]
            return (processor(pictures, return_tensors="pt")["pixel_values"],)

        return decode
    tokenizer = transformers.AutoTokenizer.from_pretrained(model.name)

    def tokenize(texts: list[str]) -> tuple[Tensor, ...]:
        options = {"padding": True, "truncation": True, "max_length": model.max_length}
        tokens = tokenizer(texts, return_tensors="pt", **options)
        return tokens["input_ids"], tokens["attention_mask"]

    return tokenize


def export(model: Model, engine: str, rows: list[Any], folder: Path) -> None:
    """Write the files that `load` reads. The `rows` must differ in length."""
    if engine == "torch":
        return
    network, inputs = _Network(model).eval(), _preparing(model)(rows)
    if engine == "openvino":
        import openvino

        shapes = [[-1, -1] if model.max_length else [-1, *x.shape[1:]] for x in inputs]
        converted = openvino.convert_model(network, example_input=inputs, input=shapes)
        openvino.save_model(converted, folder / "model.xml", compress_to_fp16=False)
        return
    from onnxruntime import quantization
    from onnxruntime.transformers import optimizer

    names, plain = ["first", "mask"][: len(inputs)], str(folder / "float32.onnx")
    free = {0: "rows", 1: "tokens"} if model.max_length else {0: "rows"}
    axes = dict.fromkeys(names, free)
    network.model.set_attn_implementation("eager")  # the form that ONNX Runtime can fuse
    options = {"input_names": names, "dynamic_axes": axes, "opset_version": 17, "dynamo": False}
    torch.onnx.export(network, inputs, plain, **options)
    optimizer.optimize_model(plain, opt_level=0).save_model_to_file(str(folder / "fused.onnx"))
    quantization.quantize_dynamic(
        plain, folder / "int8.onnx", op_types_to_quantize=["MatMul"], per_channel=True
    )


def load(model: Model, setting: Setting, folder: Path) -> list[Compute]:
    """The copies, each for a thread of its own."""
    threads, copies = CORES // setting.copies, range(setting.copies)
    if setting.engine == "torch":
        return [_on_torch(model, getattr(torch, setting.precision), threads) for _ in copies]
    if setting.engine == "onnxruntime":
        import onnxruntime

        onnxruntime.disable_telemetry_events()
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = threads
        path = folder / f"{setting.precision}.onnx"
        sessions = [onnxruntime.InferenceSession(path, options) for _ in copies]
        return [_around(model, lambda feed, own=own: own.run(None, feed)[0]) for own in sessions]
    import openvino

    precision = {"float32": "f32", "bfloat16": "bf16"}[setting.precision]
    hints = {"INFERENCE_PRECISION_HINT": precision, "NUM_STREAMS": setting.copies}
    hints |= {"INFERENCE_NUM_THREADS": CORES, "ENABLE_HYPER_THREADING": True}
    hints |= {"ENABLE_CPU_PINNING": False}  # or the copies in several processes would share a core
    compiled = openvino.Core().compile_model(folder / "model.xml", "CPU", hints)

    def infer(request: Any, feed: dict[str, Any]) -> Any:
        request.start_async(list(feed.values()))
        request.wait()
        return request.get_output_tensor(0).data.copy()

    requests = [compiled.create_infer_request() for _ in copies]
    return [_around(model, lambda feed, own=own: infer(own, feed)) for own in requests]


def _around(model: Model, run: Callable[[dict[str, Any]], Any]) -> Compute:
    prepare = _preparing(model)

    def compute(rows: list[Any]) -> Tensor:
        arrays = (tensor.numpy() for tensor in prepare(rows))
        return torch.from_numpy(run(dict(zip(["first", "mask"], arrays, strict=False))))

    return compute


def _on_torch(model: Model, dtype: torch.dtype, threads: int) -> Compute:
    if model.auto_class == "AutoModel":
        from sentence_transformers import SentenceTransformer

        encoder = SentenceTransformer(model.name, device="cpu", model_kwargs={"dtype": dtype})

        def run(rows: list[Any]) -> Tensor:
            return encoder.encode(rows, batch_size=len(rows), convert_to_tensor=True).float()
    else:
        network, prepare = _Network(model).eval().to(dtype), _preparing(model)
        if model.max_length is None:
            network.to(memory_format=torch.channels_last)

        def run(rows: list[Any]) -> Tensor:
            return network(*prepare(rows))

    @torch.inference_mode()
    def compute(rows: list[Any]) -> Tensor:
        if torch.get_num_threads() != threads:
            torch.set_num_threads(threads)
        return run(rows)

    return compute
