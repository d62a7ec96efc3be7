"""Each Hugging Face example, as a job and over REST, beside transformers on each row alone."""

import base64
import csv
import io
import json
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import soundfile
import soxr
import torch
from PIL import Image

import hetero
from hetero.spec import load_spec
from tests.jobs.rows import run_job
from tests.server import ROOT, Server

transformers = pytest.importorskip("transformers")
pytestmark = pytest.mark.slow


def prompts(_):
    path = ROOT / "examples/prompts.csv"
    with path.open() as file:
        return path, [row["text"] for row in csv.DictReader(file)]


def files_in(folder):
    return folder, [path.read_bytes() for path in sorted(folder.iterdir())]


def pictures(folder):
    Image.effect_mandelbrot((300, 200), (-2, -1, 1, 1), 50).save(folder / "a.png")
    Image.radial_gradient("L").convert("CMYK").save(folder / "b.jpg")
    Image.open(ROOT / "docs/status-page.png").convert("RGBA").save(folder / "c.png")
    return files_in(folder)


def clips(folder):
    if shutil.which("espeak-ng") is None:
        pytest.skip("needs espeak-ng")
    for name, words in [("a.wav", "Good morning."), ("b.wav", "One, two, three, four, five.")]:
        subprocess.run(["espeak-ng", "-s", "130", "-w", folder / name, words], check=True)
    return files_in(folder)


def embed(name):
    tokenizer, model = (
        each.from_pretrained(name) for each in (transformers.AutoTokenizer, transformers.AutoModel)
    )

    def answer(text):
        mean = model(**tokenizer(text, return_tensors="pt")).last_hidden_state[0].mean(0)
        return {"embedding": pytest.approx((mean / mean.norm()).tolist(), abs=1e-5)}

    return answer


def label(name):
    classify = transformers.pipeline("image-classification", name)

    def answer(file):
        best = classify(Image.open(io.BytesIO(file)))[0]
        return {"best.label": best["label"], "best.score": pytest.approx(best["score"], abs=1e-4)}

    return answer


def transcribe(name):
    processor = transformers.AutoProcessor.from_pretrained(name)
    model = transformers.WhisperForConditionalGeneration.from_pretrained(name)

    def answer(file):
        samples = soxr.resample(*soundfile.read(io.BytesIO(file), dtype=np.float32), 16000)
        tokens = model.generate(**processor(samples, sampling_rate=16000, return_tensors="pt"))
        text = processor.decode(tokens[0], skip_special_tokens=True)
        assert text.strip()
        return {"text": text}

    return answer


def generate(kind, new_tokens):
    def load(name):
        tokenizer, model = (
            transformers.AutoTokenizer.from_pretrained(name),
            getattr(transformers, kind).from_pretrained(name),
        )

        def answer(text):
            prompt = tokenizer(text, return_tensors="pt")
            start = 0 if model.config.is_encoder_decoder else prompt.input_ids.shape[1]
            tokens = model.generate(**prompt, max_new_tokens=new_tokens)[0, start:]
            return {"answer": tokenizer.decode(tokens, skip_special_tokens=True)}

        return answer

    return load


EXAMPLES = {
    "embed": (prompts, embed),
    "label": (pictures, label),
    "transcribe": (clips, transcribe),
    "translate": (prompts, generate("AutoModelForSeq2SeqLM", 40)),
    "complete": (prompts, generate("AutoModelForCausalLM", 12)),
}


@pytest.fixture(scope="module")
def server():
    with Server("--allow-hub") as started:
        yield started


@pytest.mark.parametrize(
    "example", [pytest.param(e, marks=[pytest.mark.long] * (e != "embed")) for e in EXAMPLES]
)
def test_an_example_answers_as_transformers_does(example, ray_cluster, server, tmp_path):
    spec, (make_data, load) = load_spec(ROOT / f"examples/{example}.yaml"), EXAMPLES[example]
    (tmp_path / "data").mkdir()
    data, rows = make_data(tmp_path / "data")
    try:
        answer = load(spec.modules[0].args["name"])
    except OSError as error:
        pytest.skip(f"the model cannot be fetched from the Hugging Face hub: {error}")
    with torch.no_grad():
        expected = list(map(answer, rows))

    with hetero.Pipeline(spec) as pipeline:
        run_job(pipeline, data, tmp_path / "out.jsonl")
        plain = "module 'tokens' is batched in the plain way, not continuously, since its model has"
        notes = (f"{plain} an encoder",) * (example in ("transcribe", "translate"))
        assert pipeline.plan.notes == notes  # so the rows did run together
    found = map(json.loads, (tmp_path / "out.jsonl").read_text().splitlines())
    assert [{key: row[key] for key in spec.outputs} for row in found] == expected

    def ask(row):
        value = row if isinstance(row, str) else base64.b64encode(row).decode()
        body = {"inputs": dict.fromkeys(spec.inputs, (value,))}
        outputs = server.http.post(f"/v1/pipelines/{example}/run", json=body).json()["outputs"]
        return {key: each[0] for key, each in outputs.items()}

    fields = spec.model_dump(mode="json")
    for module in fields["modules"]:  # each worker takes seconds to import transformers
        module |= {"device": "cpu", "worker": "cpu"}
    server.create(fields | {"workers": {}})
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(ask, rows * 2)) == expected * 2
    server.http.delete(f"/v1/pipelines/{example}")
