"""The standard routes of one real server, through the `openai` client."""

import io
import json
import re
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import av
import numpy as np
import pytest
import torch

from hetero.api.standard.subtitles import to_srt, to_vtt
from hetero.spec.loading import read_document
from tests.server import ROOT, Server, wait_until
from tests.standard.support import (
    PROMPTS,
    TEXTS,
    WHISPER,
    layers,
    library,
    save_bert,
    save_embedder,
    speech,
    transformers,
)

openai = pytest.importorskip("openai")

OWN = {
    "name": "own",
    "task": "embeddings",
    "inputs": {"words": {"dtype": "string"}},
    "modules": [{"name": "counts", "function": "tests.standard.steps:letters"}],
}
STORY = (
    "The river runs past the house, and then it reaches the sea. A small boat waits in the "
    "harbour. Every morning the baker opens his shop before the sun is up. Children walk to school "
    "along the old road. In the evening the streets are quiet, and the lamps come on one by one. "
    "Next week there will be a market in the square. Farmers bring apples, cheese and honey. "
    "Nobody knows who built the bridge, but it has stood for five hundred years."
)


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    modules = layers.Pooling(16, include_prompt=False), layers.Dense(16, 12), layers.Normalize()
    (folder / "own.json").write_text(json.dumps(OWN))
    return {
        "embedder": save_embedder(folder / "embedder", *modules, prompts=PROMPTS),
        "ranker": save_bert(folder / "ranker", "BertForSequenceClassification", num_labels=1),
        "own": str(folder / "own.json"),
    }


@pytest.fixture(scope="module")
def server(folders):
    flags = "--max-texts", 100, "--max-queue", 8, "--allow-import", "tests.standard.steps"
    with Server(*folders.values(), *flags, token="secret") as server:
        yield server


def client_of(server, key="secret"):
    http = openai.DefaultHttpxClient(trust_env=False)
    return openai.OpenAI(base_url=f"{server.url}/v1", api_key=key, max_retries=0, http_client=http)


@pytest.fixture(scope="module")
def client(server):
    with client_of(server) as client:
        yield client


@pytest.fixture(scope="module")
def embedder(folders):
    return library.SentenceTransformer(folders["embedder"])


def assert_vectors(answer, expected):
    assert [item.index for item in answer.data] == list(range(len(expected)))
    np.testing.assert_allclose([item.embedding for item in answer.data], expected, atol=1e-5)


def count_tokens(model, texts, **options):
    return int(model.preprocess(texts, **options)["attention_mask"].sum())


def test_models_are_listed_and_found_by_both_names(client, folders):
    names = {"embedder", "ranker", "own", folders["embedder"], folders["ranker"]}
    assert {model.id for model in client.models.list()} == names
    assert client.models.retrieve(folders["ranker"]).task == "rerank"


@pytest.mark.parametrize("options", [{}, {"encoding_format": "float"}], ids=["base64", "float"])
@pytest.mark.parametrize("repeats", [1, 16])
def test_embeddings_are_the_librarys(client, folders, embedder, options, repeats):
    texts = [f"{text} {'a ' * number}" for number in range(repeats) for text in TEXTS]
    answer = client.embeddings.create(model=folders["embedder"], input=texts, **options)
    assert_vectors(answer, embedder.encode(texts))
    assert answer.usage.prompt_tokens == answer.usage.total_tokens == count_tokens(embedder, texts)
    assert answer.model == folders["embedder"]


def test_dimensions_keep_a_vectors_length_of_one(client, embedder):
    answer = client.embeddings.create(model="embedder", input=TEXTS[0], dimensions=5)
    assert_vectors(answer, embedder.encode(TEXTS[:1], truncate_dim=5, normalize_embeddings=True))
    assert_vectors(client.embeddings.create(model="own", input="aab", dimensions=1), [[2]])


def test_token_ids_stand_for_their_text(client, embedder):
    ids = embedder.tokenizer(TEXTS, truncation=True)["input_ids"]
    assert_vectors(client.embeddings.create(model="embedder", input=ids), embedder.encode(TEXTS))
    answer = client.embeddings.create(model="embedder", input=ids[0])
    assert_vectors(answer, embedder.encode(TEXTS[:1]))
    assert answer.usage.prompt_tokens == len(ids[0])


def test_merged_requests_keep_their_own_prompts_and_usage(server, client, embedder):
    cases = [(text, name) for text in TEXTS for name in (None, *PROMPTS)]
    vectors = [embedder.encode([text], prompt_name=name) for text, name in cases]
    counts = [count_tokens(embedder, [text], prompt=PROMPTS.get(name)) for text, name in cases]

    def ask(case):
        extra = {"prompt_name": case[1]}
        return client.embeddings.create(model="embedder", input=case[0], extra_body=extra)

    def statistics():
        return server.http.get("/v2/models/embedder/stats").json()["model_stats"][0]

    def has_merged():
        before = statistics()
        with ThreadPoolExecutor(8) as pool:
            answers = list(pool.map(ask, cases))
        for answer, expected, count in zip(answers, vectors, counts, strict=True):
            assert_vectors(answer, expected)
            assert answer.usage.prompt_tokens == count
        return statistics()["execution_count"] - before["execution_count"] < len(cases)

    wait_until(has_merged, 60)


def test_reranking_gives_the_librarys_scores_best_first(server, folders):
    documents = [f"{text} {'b ' * number}" for number in range(7) for text in TEXTS]
    expected = library.CrossEncoder(folders["ranker"]).predict([("a b", d) for d in documents])
    body = {"model": "ranker", "query": "a b", "documents": documents}
    results = server.http.post("/v1/rerank", json=body).json()["results"]
    scores = [result["relevance_score"] for result in results]
    assert scores == sorted(scores, reverse=True) and len(scores) == len(documents)
    np.testing.assert_allclose(scores, expected[[own["index"] for own in results]], atol=1e-5)
    body |= {"documents": [{"text": text} for text in documents], "return_documents": True}
    best = server.http.post("/v1/rerank", json=body | {"top_n": 2}).json()["results"]
    assert best == [own | {"document": {"text": documents[own["index"]]}} for own in results[:2]]


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"input": []}, "is empty"),
        ({"input": [[]]}, "wrong form"),
        ({"input": ["a", 1]}, "wrong form"),
        ({"input": [2, [3]]}, "wrong form"),
        ({"input": None}, "wrong form"),
        ({"input": ["a"] * 101}, "101 texts, over the limit of 100"),
        ({"input": ["a"] * 100_000}, "100,000 texts"),
        ({"input": [2] * 400_000}, "over 300,000 token ids"),
        ({"input": [5, 6]}, "not its token ids"),
        ({"input": [2, 10**30, 3]}, "not its token ids"),
        ({"input": [2, *[5] * 30, 3]}, "32 token ids, and the model takes 20"),
        ({"model": "own", "input": [2, 3]}, "takes no token ids"),
        ({"model": "ranker"}, "is for rerank, not embeddings"),
        ({"dimensions": 13}, "vectors have 12"),
        ({"dimensions": 0}, "dimensions"),
        ({"encoding_format": "int8"}, "encoding_format"),
        ({"prompt_name": "querry"}, "did you mean 'query'"),
        ({"normalize": False}, "unknown field"),
    ],
)
def test_a_wrong_request_for_embeddings(client, fields, message):
    with pytest.raises(openai.BadRequestError, match=message) as caught:
        client.post(
            "/embeddings", body={"model": "embedder", "input": "a"} | fields, cast_to=object
        )
    assert caught.value.type == "invalid_request_error"


@pytest.mark.parametrize(
    "fields",
    [
        {"documents": []},
        {"documents": "a"},
        {"documents": [None]},
        {"top_n": 0},
        {"rank_fields": []},
    ],
    ids=str,
)
def test_a_wrong_request_for_a_ranking(server, fields):
    body = {"model": "ranker", "query": "a", "documents": ["b"]} | fields
    response = server.http.post("/v1/rerank", json=body)
    assert response.status_code == 400
    assert next(iter(fields)) in response.json()["error"]["message"]


def test_the_token_the_metrics_and_the_log_are_the_servers(server, client, folders):
    with client_of(server, "wrong") as stranger, pytest.raises(openai.AuthenticationError):
        stranger.models.list()
    with pytest.raises(openai.NotFoundError, match="did you mean 'embedder'") as caught:
        client.embeddings.create(model="embeder", input="a")
    assert (caught.value.code, caught.value.param) == ("model_not_found", "model")
    answer = client.embeddings.create(model=folders["embedder"], input="private words")
    line = wait_until(lambda: re.search(f".*{answer._request_id}.*", server.log))[0]
    assert json.loads(line)["pipeline"] == "embedder" and "private words" not in server.log
    series = 'pipeline="embedder",route="/v1/embeddings",status="200"'
    assert series in server.http.get("/metrics").text


def test_an_output_that_planning_could_not_judge(server, client):
    step = {"name": "loud", "function": "tests.standard.steps:shout"}
    server.create(OWN | {"name": "misfit", "modules": [step]})
    with pytest.raises(openai.InternalServerError, match="'loud' is not a tensor"):
        client.embeddings.create(model="misfit", input="a")
    server.http.delete("/v1/pipelines/misfit")


def test_an_alias_that_two_pipelines_have_stands_for_neither(server, client):
    server.create(OWN | {"name": "one", "alias": "shared"})
    assert_vectors(client.embeddings.create(model="shared", input="ab"), [[1, 1]])
    server.create(OWN | {"name": "other", "alias": "shared"})
    with pytest.raises(openai.BadRequestError, match="one and other have the alias"):
        client.embeddings.create(model="shared", input="ab")
    for name in ("one", "other"):
        server.http.delete(f"/v1/pipelines/{name}")


@pytest.fixture(scope="module")
def whisper():
    """A function that gives transformers' own text and segments."""
    try:
        processor = transformers.AutoProcessor.from_pretrained(WHISPER)
        model = transformers.AutoModelForSpeechSeq2Seq.from_pretrained(WHISPER)
    except OSError:
        pytest.skip(f"needs {WHISPER}")

    def transcribe(samples, prompt=None, **options):
        whole = {"truncation": False, "padding": "longest"} if len(samples) > 480_000 else {}
        features = processor(samples, sampling_rate=16000, return_tensors="pt", **whole)
        if prompt:
            options["prompt_ids"] = processor.get_prompt_ids(prompt, return_tensors="pt")
        with torch.no_grad():
            made = model.generate(**features, return_segments=True, **options)
        return processor.decode(made["sequences"][0], skip_special_tokens=True), made["segments"][0]

    return transcribe


@pytest.fixture(scope="module")
def listener(whisper):
    with Server(WHISPER, "--in-process") as server, client_of(server) as client:
        yield (
            server,
            lambda file, **options: client.audio.transcriptions.create(
                model=WHISPER, file=file, **options
            ),
        )


def test_long_sound_gets_transformers_text_and_times(whisper, listener):
    transcribe, (samples, file) = listener[1], speech(STORY)
    assert len(samples) > 32 * 16000
    text, segments = whisper(samples, "A village.", return_timestamps=True)
    found = transcribe(file, prompt="A village.", response_format="verbose_json")
    assert (found.text, found.language) == (text.strip(), "english")
    assert found.duration == len(samples) / 16000
    times = [[min(float(own[key]), found.duration) for key in ("start", "end")] for own in segments]
    np.testing.assert_allclose([[own.start, own.end] for own in found.segments], times, atol=1e-3)
    assert "".join(own.text for own in found.segments) == text
    first = found.segments[0]
    assert -1 < first.avg_logprob < 0 < first.no_speech_prob < 0.5 < first.compression_ratio


@pytest.mark.long
def test_long_sound_gets_the_same_text_on_every_route(whisper, listener):
    (server, transcribe), (samples, file) = listener, speech(STORY, 3)
    text, _ = whisper(samples, return_timestamps=True)
    assert transcribe(file).text == text.strip()
    response = server.http.post("/v1/pipelines/whisper-tiny/run", content=file)
    assert response.json()["outputs"] == {"answer": [text]}


def test_a_short_clip_in_each_format_and_language(whisper, listener):
    transcribe, (samples, file) = listener[1], speech("Good morning.")
    assert transcribe(file).text == whisper(samples)[0].strip()
    french = transcribe(file, language="fr", response_format="text", temperature=0)
    assert french == whisper(samples, language="fr")[0].strip() + "\n"
    text = whisper(samples, language="en", return_timestamps=True)[0].strip()
    cue = rf"00:00:00(.)000 --> 00:00:0\d\1\d{{3}}\n{re.escape(text)}\n\n"
    assert re.fullmatch(f"1\n{cue}", transcribe(file, language="en", response_format="srt"))
    assert re.fullmatch(f"WEBVTT\n\n{cue}", transcribe(file, language="en", response_format="vtt"))


@pytest.mark.long
def test_a_step_of_ones_own_is_never_passed_over(whisper, tmp_path):
    spec = read_document(ROOT / "examples/transcribe.yaml") | {"task": "transcription"}
    spec["modules"].append({"name": "loud", "function": "tests.standard.steps:shout"})
    (tmp_path / "spec.json").write_text(json.dumps(spec))
    samples, file = speech(STORY)
    expected = whisper(samples, language="en", return_timestamps=True)[0]
    with Server(tmp_path / "spec.json") as server, client_of(server) as client:
        transcribe = partial(client.audio.transcriptions.create, model="transcribe", file=file)
        assert transcribe(language="en").text.split() == expected.upper().split()
        with pytest.raises(openai.BadRequestError, match="changes its model's text"):
            transcribe(response_format="srt")


@pytest.mark.long
def test_samples_differ(listener):
    file = speech("Zyx qwerty blorp.")[1]
    assert len({listener[1](file, temperature=1, language="en").text for _ in range(4)}) > 1


@pytest.mark.parametrize(
    ("container", "codec"),
    [("mp4", "aac"), ("webm", "libopus"), ("ogg", "flac"), ("adts", "aac"), ("mpeg", "mp2")],
)
def test_what_phones_and_browsers_record_is_read(container, codec):
    from hetero.modules.hf.media import read_sound

    tone = (np.sin(np.arange(16000) * 0.2) / 2).astype(np.float32)
    frame = av.AudioFrame.from_ndarray(tone[None], "flt", "mono")
    frame.sample_rate, frame.pts = 16000, 0
    with av.open(file := io.BytesIO(), "w", container) as recording:
        stream = recording.add_stream(codec, 16000, layout="mono")
        recording.mux([*stream.encode(frame), *stream.encode(None)])
    found = read_sound(file.getvalue(), 16000)
    assert abs(len(found) - len(tone)) < 2048
    assert found[4000:12000].std() == pytest.approx(tone.std(), rel=0.1)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"language": "xx"}, "no language 'xx'"),
        ({"temperature": 1.5}, "temperature"),
        ({"response_format": "diarized_json"}, "response_format"),
        ({"response_format": "verbose_json", "timestamp_granularities": ["word"]}, "'segment'"),
        ({"include": ["logprobs"]}, "'include' is not supported"),
        ({"chunking_strategy": "auto"}, "'chunking_strategy' is not supported"),
        ({"stream": True}, "not streamed"),
        ({"prompt": "<|endoftext|>"}, "special token"),
        ({"file": b"no sound"}, "is not sound"),
    ],
)
def test_a_wrong_request_for_a_transcript(listener, options, message):
    with pytest.raises(openai.BadRequestError, match=message):
        listener[1](**{"file": speech("Hello.")[1]} | options)


def test_a_text_cannot_break_out_of_its_subtitle():
    segments = [{"start": 3599.9996, "end": 3661.5, "text": " a\n\n<b> --> c"}]
    assert to_srt(segments) == "1\n01:00:00,000 --> 01:01:01,500\na <b> → c\n\n"
    assert to_vtt(segments) == "WEBVTT\n\n01:00:00.000 --> 01:01:01.500\na &lt;b&gt; → c\n\n"
