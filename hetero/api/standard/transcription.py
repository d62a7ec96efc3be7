"""`POST /v1/audio/transcriptions`."""

import math
import secrets
import time
from typing import Annotated, Any, Literal

import msgspec

from hetero.api.codecs.uploads import MULTIPART, form_fields
from hetero.api.openapi import BINARY, OBJECT, TEXT, json_content, list_of, object_schema
from hetero.api.replies import Reply, json_reply
from hetero.api.request import Request
from hetero.api.routing import Operation, Routes
from hetero.api.standard.bodies import read
from hetero.api.standard.models import TAG, find_model
from hetero.api.standard.subtitles import to_srt, to_vtt
from hetero.api.standard.texts import Keywords, misfit
from hetero.errors import InputError, UnreadableError, did_you_mean
from hetero.pipeline.running.inference import Extras
from hetero.service.served_pipeline import ServedPipeline
from hetero.spec import PipelineSpec
from hetero.spec.tasks import readers_of, task_inputs, task_modules
from hetero.spec.text import decode

_TIMED_FORMATS = ("srt", "vtt", "verbose_json")
_PLAIN_TEXT = "text/plain; charset=utf-8"
_GRANULARITIES = "timestamp_granularities"

_FORM = object_schema(
    {"file": BINARY["schema"], "model": TEXT | {"example": "whisper-tiny"}},
    language=TEXT,
    prompt=TEXT,
    temperature={"type": "number", "minimum": 0, "maximum": 1},
    response_format={"enum": ["json", "text", *_TIMED_FORMATS]},
)
_TRANSCRIBE = Operation(
    TAG,
    json_content(object_schema({"text": TEXT}, segments=list_of(OBJECT)))
    | {"text/plain": {"schema": TEXT}},
    errors=(404, 503, 504),
    body={MULTIPART: {"schema": _FORM}},
)


class Form(msgspec.Struct):
    model: str
    language: Annotated[str, msgspec.Meta(max_length=100)] = ""
    prompt: Annotated[str, msgspec.Meta(max_length=20_000)] = ""
    temperature: Annotated[float, msgspec.Meta(ge=0, le=1)] | None = None
    response_format: Literal["json", "text", "srt", "vtt", "verbose_json"] = "json"
    timestamp_granularities: str = ""
    stream: bool = False


routes = Routes()


@routes.add("POST", "/v1/audio/transcriptions", _TRANSCRIBE)
async def transcribe(request: Request) -> Reply:
    """What is said in a file, from a pipeline with `task: transcription`."""
    form, file = await read(request, _decode)
    served = find_model(request, form.model, "transcription")
    text, transcripts = await request.unless_client_leaves(_transcribe(served, form, file))
    return _encode(form.response_format, text.strip(), transcripts)


def _decode(request: Request, body: bytearray) -> tuple[Form, bytes]:
    content_type = request.header(b"content-type")
    if not content_type.lower().startswith(MULTIPART):
        raise UnreadableError(f"the body is not a form; send {MULTIPART} with a file and a model")
    fields = {
        key.removesuffix("[]"): parts for key, parts in form_fields(body, content_type).items()
    }
    files = fields.pop("file", [])
    if len(files) != 1:
        raise InputError(f"the form has {len(files)} files; send one, as the field 'file'", "file")
    texts = {}
    for key, parts in fields.items():
        if key not in Form.__struct_fields__:
            hint = did_you_mean(key[:100], Form.__struct_fields__) or "; leave it out"
            raise InputError(f"the field {key[:100]!r} is not supported{hint}", key[:100])
        if len(set(parts)) > 1 and key != _GRANULARITIES:
            raise InputError(f"the form has several values for '{key}'; give one", key)
        if text := decode(b",".join(dict.fromkeys(parts)), f"field '{key}'"):
            texts[key] = text
    try:
        form = msgspec.convert(texts, Form, strict=False)
    except msgspec.ValidationError as error:
        raise InputError(f"the form is wrong ({error!s:.200}); /docs lists its fields") from None
    if form.stream:
        raise InputError("a transcript is not streamed; leave 'stream' out", "stream")
    is_verbose = form.response_format == "verbose_json"
    if form.timestamp_granularities not in ("", "segment" * is_verbose):
        raise InputError(
            f"{_GRANULARITIES} can only be 'segment', with the response_format verbose_json; "
            "ask for that, or leave it out",
            _GRANULARITIES,
        )
    return form, files[0]


async def _transcribe(
    served: ServedPipeline, form: Form, file: bytes
) -> tuple[str, list[dict[str, Any]]]:
    """Long sound takes several runs, each with a deadline of its own, and a transcript."""
    spec, settings = served.spec, _settings(form)
    modules = _processor_and_model(spec)
    if modules is None and (asked := [key for key in settings if settings[key]]):
        field = "response_format" if asked[0] == "timestamps" else asked[0]
        raise InputError(
            f"pipeline '{spec.name}' cannot honour this {field}, which needs a model such as "
            "Whisper in an hf.Generate straight after the hf.Processor; leave that out",
            field,
        )
    is_decoded = modules is not None and _is_output(spec, modules[1])
    if settings.get("timestamps") and not is_decoded:
        raise InputError(
            f"pipeline '{spec.name}' changes its model's text, which timestamps would pass over; "
            "ask for json or text",
            "response_format",
        )
    with served.admitted():
        if modules is None:
            return (await _run(served, file, Extras()))[0], []
        (processor, model), texts, transcripts = modules, [], []
        while True:
            if form.temperature:
                settings["seed"] = secrets.randbits(62)
            keywords: Keywords = {
                processor: {"with_seconds": True},
                model: {"transcribe": settings},
            }
            text, results = await _run(served, file, Extras.of([f"{model}.transcripts"], keywords))
            texts.append(text)
            transcripts += results[f"{model}.transcripts"]
            settings["resume"] = transcripts[-1].get("resume")
            if not settings["resume"]:  # a step of the user's own may have stripped each text
                return ("" if is_decoded else " ").join(texts), transcripts


async def _run(served: ServedPipeline, file: bytes, extras: Extras) -> tuple[str, dict[str, Any]]:
    spec = served.spec
    inputs, output = {task_inputs(spec)[0]: [file]}, spec.outputs[0]
    results = await served.infer_admitted(inputs, (output,), time.monotonic(), extras)
    match results[output]:
        case [str(text)]:
            return text, results
    raise misfit(spec, "is not a list with a text for each file")


def _settings(form: Form) -> dict[str, Any]:
    """The fields of `TranscriptionSettings` that the form gives."""
    settings = {
        "language": form.language,
        "prompt": form.prompt.strip(),
        "timestamps": form.response_format in _TIMED_FORMATS,
        "scores": form.response_format == "verbose_json",
    }
    given: dict[str, Any] = {key: value for key, value in settings.items() if value}
    return given if form.temperature is None else given | {"temperature": form.temperature}


def _processor_and_model(spec: PipelineSpec) -> tuple[str, str] | None:
    """Their names, if one hf.Processor feeds one hf.Generate, and hf.Decode reads that."""
    match task_modules(spec, "hf.Processor"), task_modules(spec, "hf.Generate"):
        case [processor], [model] if model.inputs == [processor.name]:
            are_decoders = {reader.type for reader in readers_of(spec, model.name)} == {"hf.Decode"}
            if are_decoders and readers_of(spec, processor.name) == [model]:
                return processor.name, model.name
    return None


def _is_output(spec: PipelineSpec, model: str) -> bool:
    return spec.outputs[0] in [decoder.name for decoder in readers_of(spec, model)]


def _encode(response_format: str, text: str, transcripts: list[dict[str, Any]]) -> Reply:
    segments = [segment for part in transcripts for segment in part.get("segments", ())]
    if response_format in ("srt", "vtt"):
        subtitles = to_srt(segments) if response_format == "srt" else to_vtt(segments)
        return Reply([subtitles.encode()], _PLAIN_TEXT)
    if response_format == "text":
        return Reply([f"{text}\n".encode()], _PLAIN_TEXT)
    answer: dict[str, Any] = {"text": text}
    if transcripts:
        answer["usage"] = {"type": "duration", "seconds": math.ceil(transcripts[0]["seconds"])}
    if response_format == "verbose_json":
        answer |= {
            "task": "transcribe",
            "language": transcripts[0]["language"],
            "duration": transcripts[0]["seconds"],
            "segments": [{"id": number} | segment for number, segment in enumerate(segments)],
        }
    return json_reply(answer)
