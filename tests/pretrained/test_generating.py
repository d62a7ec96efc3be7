"""`hf.Generate` and `hf.Decode` on a batch, beside transformers on each prompt alone."""

import io
import shutil
import subprocess

import pytest
import soundfile
import soxr
import torch
from torch.testing import assert_close

from hetero.errors import ModuleError, SpecError
from tests.pretrained.support import TEXTS, answer, hf, ids_of, running, save, transformers

WHISPER = "openai/whisper-tiny"


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"eos_token_id": list(range(4, 12))},
        {"eos_token_id": list(range(4, 12)), "num_beams": 3},
        {"eos_token_id": list(range(12, 20)), "pad_token_id": 5, "num_beams": 2},
        {"stop_strings": list("abcdefgh")},
        {"stop_strings": list("abcdefgh"), "num_beams": 2},
        {"no_repeat_ngram_size": 1, "min_length": 6},
    ],
    ids=str,
)
@pytest.mark.parametrize(
    "kind", ["GPT2LMHeadModel", "LlamaForCausalLM", "T5ForConditionalGeneration"]
)
def test_each_prompt_gets_transformers_text_and_the_same_row_as_alone(tmp_path, kind, options):
    model, options = save(tmp_path, kind), options | {"max_new_tokens": 8}
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path)
    modules = (
        hf("tokens", "Tokenizer", tmp_path),
        hf("new", "Generate", tmp_path, **options),
        hf("said", "Decode", tmp_path),
    )
    with running(*modules, outputs=["new", "said"]) as pipeline:
        together = pipeline(text=TEXTS)
        assert_close(together["new"], torch.cat([pipeline(text=[text])["new"] for text in TEXTS]))
    for text, found in zip(TEXTS, together["said"], strict=True):
        prompt = tokenizer(text, return_tensors="pt")
        made = model.generate(**prompt, tokenizer=tokenizer, **options)[0]
        start = 1 if model.config.is_encoder_decoder else len(text.split())
        assert found == tokenizer.decode(made[start:], skip_special_tokens=True)


def test_a_prompt_keeps_its_end_and_must_leave_room(tmp_path):
    model = save(tmp_path, "GPT2LMHeadModel", {"model_max_length": 32})
    options, prompt = {"max_new_tokens": 6, "min_new_tokens": 6}, "a b " * 14 + "s"
    generate = hf("new", "Generate", tmp_path, **options)
    found = answer([prompt], hf("tokens", "Tokenizer", tmp_path, max_length=9), generate)
    assert_close(found, model.generate(ids_of(prompt)[:, -9:], **options)[:, 9:])
    with pytest.raises(ModuleError, match=r"29 tokens and 6 new ones .* 32 positions.* max_length"):
        answer([prompt], hf("tokens", "Tokenizer", tmp_path), generate)


@pytest.mark.parametrize("options", [{"decoder_start_token_id": 99}, {"return_timestamps": "word"}])
def test_a_setting_that_cannot_be_obeyed_is_refused(tmp_path, options):
    save(tmp_path, "T5ForConditionalGeneration")
    generate = hf("new", "Generate", tmp_path, **options)
    with pytest.raises(SpecError, match=f"{next(iter(options))} is .*; give"):
        answer(TEXTS, hf("tokens", "Tokenizer", tmp_path), generate)


def test_a_whisper_transcript_of_many_windows_is_whole(tmp_path):
    ids = {"pad_token_id": 50, "bos_token_id": 50, "eos_token_id": 50, "decoder_start_token_id": 51}
    sizes = {"vocab_size": 104, "num_mel_bins": 8, "d_model": 12, "begin_suppress_tokens": None}
    sizes |= {"encoder_layers": 1, "decoder_layers": 1, "max_source_positions": 50}
    torch.manual_seed(0)
    config = transformers.WhisperConfig(max_target_positions=16, **sizes, **ids)
    model = transformers.WhisperForConditionalGeneration(config).eval()
    model.generation_config = transformers.GenerationConfig(
        max_length=16, no_timestamps_token_id=52, is_multilingual=False, **ids
    )
    model.save_pretrained(tmp_path)
    mel, mask = torch.randn(2, 8, 600), (torch.arange(600) < torch.tensor([[600], [300]])).long()
    generate = hf("new", "Generate", tmp_path, ["mel", "mask"], return_timestamps=True)
    with running(generate, inputs={"mel": {}, "mask": {"dtype": "int64"}}) as pipeline:
        found = pipeline(mel=mel, mask=mask)["new"].unbind()
    for row, tokens in enumerate(found):
        expected = model.generate(mel[row, None, :, : mask[row].sum()], return_timestamps=True)[0]
        assert row or len(expected) > 16
        assert tokens[tokens != 50].tolist() == expected[expected != 50].tolist()


@pytest.fixture(scope="module")
def speech(pretrained):
    """Two files, or where nothing can speak, two of noise."""
    pretrained(transformers.AutoConfig, WHISPER)
    files = []
    for words in ("Good morning.", "The river runs past the house. Then it reaches the sea."):
        samples = torch.randn(900 * len(words), generator=torch.manual_seed(0)).numpy() / 9
        if shutil.which("espeak-ng"):
            spoken = subprocess.check_output(["espeak-ng", "--stdout", words])
            samples = soxr.resample(*soundfile.read(io.BytesIO(spoken)), 16000)
        soundfile.write(file := io.BytesIO(), samples, 16000, format="WAV")
        files.append(file.getvalue())
    return files


def transcribing(seed=0, **options):
    return running(
        hf("features", "Processor", WHISPER),
        hf("new", "Generate", WHISPER, max_new_tokens=20, language="en", **options),
        hf("said", "Decode", WHISPER),
        inputs={"sound": {"dtype": "bytes"}},
        seed=seed,
    )


def test_whispers_timestamps_are_in_its_text(speech):
    with transcribing(return_timestamps=True) as pipeline:
        found = pipeline(sound=speech)["said"]
    processor = transformers.AutoProcessor.from_pretrained(WHISPER)
    model = transformers.AutoModelForSpeechSeq2Seq.from_pretrained(WHISPER)
    for file, text in zip(speech, found, strict=True):
        samples, rate = soundfile.read(io.BytesIO(file))
        features = processor(samples, sampling_rate=rate, return_tensors="pt")
        made = model.generate(**features, max_new_tokens=20, language="en", return_timestamps=True)
        assert text == processor.decode(
            made[0], skip_special_tokens=True, decode_with_timestamps=True
        )
        assert text.startswith("<|0.")


def test_whispers_temperature_samples_by_the_seed(speech):
    with transcribing(temperature=2.0) as pipeline:
        together = pipeline(sound=speech)["said"]
        assert pipeline(sound=speech[1:])["said"] == together[1:]
    with transcribing(seed=1, temperature=2.0) as pipeline:
        assert pipeline(sound=speech[1:])["said"] != together[1:]


def test_a_ctc_transcript_keeps_its_doubled_letters(tmp_path):
    (tmp_path / "vocab.json").write_text('{"<pad>": 0, "A": 1, "L": 2, "|": 3}')
    tokenizer = transformers.Wav2Vec2CTCTokenizer(tmp_path / "vocab.json")
    tokenizer.save_pretrained(tmp_path)
    ids = [[1, 2, 2, 0, 2, 3, 1, 0]]
    found = answer(ids, hf("said", "Decode", tmp_path), inputs={"text": {"dtype": "int64"}})
    assert found == tokenizer.batch_decode(ids) == ["ALL A"]
