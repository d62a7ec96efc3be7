"""Whisper for the transcription route: one request's settings, and long sound a stretch at a time.

transformers' own loop over a sound's windows can neither pause nor go on. Here it is asked for one
window at a time, so that no run outlasts a deadline and other requests get their turn in between.
"""

import time
import zlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from hetero.errors import ModuleError

_FRAMES_A_SECOND = 100
_FRAMES_A_TIMESTAMP = 2
# Each run reads the whole file again, so that of a longer sound goes on for longer.
_RUN_SECONDS_PER_SOUND_SECOND = 1 / 240

Transcript = dict[str, Any]
"""A row's `seconds`. From windows also its `segments`, its `language`, and any `resume`."""


@dataclass(frozen=True)
class TranscriptionSettings:
    language: str | None = None
    prompt: str | None = None
    temperature: float | None = None
    seed: int | None = None
    timestamps: bool = False
    scores: bool = False  # Whisper's measures of its own confidence, which take a further pass
    resume: tuple[int, list[int]] | None = None  # a frame, and the tokens that start each window


def window_frames(config: Any) -> int:
    return _FRAMES_A_TIMESTAMP * config.max_source_positions


class Transcriber:
    """For one run. `keywords` are the spec's for `generate`, and the `settings` win over them."""

    def __init__(
        self,
        model: Any,
        tokenizer: Any,
        keywords: Mapping[str, Any],
        settings: TranscriptionSettings,
    ) -> None:
        self._model = model
        self._tokenizer = tokenizer
        self._settings = settings
        self._started = time.monotonic()
        self._window = window_frames(model.config)
        self._first_timestamp = model.generation_config.no_timestamps_token_id + 1
        self._keywords = dict(keywords)
        if settings.temperature is not None:
            self._keywords["temperature"] = settings.temperature
        if settings.language:
            self._set_language(settings.language.lower())
        if settings.prompt:
            ids = tokenizer.get_prompt_ids(settings.prompt, return_tensors="pt").to(model.device)
            kept = model.config.max_target_positions // 2 - 1  # Whisper reads the end alone
            self._keywords["prompt_ids"] = torch.cat([ids[:1], ids[1:][-kept:]])

    def transcribe(
        self, rows: Sequence[Tensor], seconds: Sequence[float], seed: int
    ) -> list[tuple[Tensor, Transcript]]:
        """The tokens of each row of features, and what else is known of it."""
        is_short = all(row.shape[-1] <= self._window for row in rows)
        if is_short and not (self._settings.timestamps or self._keywords.get("temperature")):
            tokens = self._model.generate(torch.cat(list(rows)), **self._keywords)
            return [(own, {"seconds": seconds[row]}) for row, own in enumerate(tokens)]
        results = []
        for features, length in zip(rows, seconds, strict=True):
            with torch.random.fork_rng([features.device] if features.is_cuda else []):
                torch.manual_seed(self._settings.seed or seed)
                if features.shape[-1] > self._window or self._settings.timestamps:
                    results.append(self._in_windows(features, length))
                else:
                    tokens = self._model.generate(features, **self._keywords)[0]
                    results.append((tokens, {"seconds": length}))
        return results

    def _set_language(self, language: str) -> None:
        known = self._languages().values() or ["en"]
        code = _codes_by_name().get(language, language)
        if code not in known:
            raise ModuleError(
                f"the model knows no language {language!r:.60}; give a code such as 'en', or none"
            )
        if self._languages():
            self._keywords["language"] = code

    def _languages(self) -> dict[int, str]:
        """The codes by their tokens' ids. A model for English alone has none."""
        config = self._model.generation_config
        ids = getattr(config, "lang_to_id", {}) if getattr(config, "is_multilingual", True) else {}
        return {id: token.strip("<|>") for token, id in ids.items()}

    def _in_windows(self, features: Tensor, seconds: float) -> tuple[Tensor, Transcript]:
        frame, start = self._settings.resume or (0, [])
        pause_at = self._started + seconds * _RUN_SECONDS_PER_SOUND_SECOND
        segments: list[dict[str, Any]] = []
        while frame < features.shape[-1] and not (segments and time.monotonic() > pause_at):
            window = features[..., frame : frame + self._window]
            window = nn.functional.pad(window, (0, self._window - window.shape[-1]))
            found = self._generate(window, start)
            sequence, begin = found[0]["result"], found[0]["idxs"][0]
            start = sequence[:begin].tolist()
            shared = self._scores(window, sequence, begin) if self._settings.scores else {}
            segments += [self._segment(segment, frame, seconds) | shared for segment in found]
            frame += self._frames_done(found[-1]["tokens"].tolist())
        transcript = {
            "seconds": seconds,
            "language": _names_by_code()[self._language_in(start) or "en"],
            "segments": [segment for segment in segments if segment["text"]],
            "resume": (frame, start) if frame < features.shape[-1] else None,
        }
        tokens = [token for segment in segments for token in segment["tokens"]]
        return features.new_tensor(tokens, dtype=torch.int64), transcript

    def _generate(self, window: Tensor, start: list[int]) -> list[dict[str, Any]]:
        """Its segments. Later windows start as the first did, with its prompt and its language."""
        keywords = self._keywords | {"return_timestamps": True, "return_segments": True}
        if start:
            keywords["decoder_input_ids"] = torch.tensor([start], device=window.device)
            keywords |= {"prompt_ids": None, "language": self._language_in(start)}
        result = self._model.generate(window, force_unique_generate_call=True, **keywords)
        return result["segments"][0]

    def _language_in(self, start: list[int]) -> str | None:
        languages = self._languages()
        return next((languages[token] for token in start if token in languages), None)

    def _frames_done(self, last: list[int]) -> int:
        """Two timestamps end a window whose last words were cut off, and are to be heard again."""
        if len(last) < 2 or min(last[-2:]) < self._first_timestamp:
            return self._window
        return (last[-2] - self._first_timestamp) * _FRAMES_A_TIMESTAMP or self._window

    def _segment(self, found: Mapping[str, Any], frame: int, seconds: float) -> dict[str, Any]:
        """Whisper's times may reach into the silence that pads a window."""
        offset, tokens = frame / _FRAMES_A_SECOND, found["tokens"].tolist()
        return {
            "seek": frame,
            **{key: round(min(offset + float(found[key]), seconds), 3) for key in ("start", "end")},
            "text": self._tokenizer.decode(tokens, skip_special_tokens=True),
            "tokens": tokens,
            "temperature": self._keywords.get("temperature") or 0.0,
        }

    def _scores(self, window: Tensor, sequence: Tensor, begin: int) -> dict[str, float]:
        """Of a window, from the model's logits before any token is suppressed."""
        logits = self._model(window, decoder_input_ids=sequence[None, :-1]).logits[0]
        logprobs = logits.float().log_softmax(-1)
        opening = sequence.tolist().index(self._model.generation_config.decoder_start_token_id)
        text = self._tokenizer.decode(sequence[begin:], skip_special_tokens=True).strip().encode()
        return {
            "avg_logprob": float(logprobs[begin - 1 :].gather(1, sequence[begin:, None]).mean()),
            "compression_ratio": len(text) / len(zlib.compress(text)),
            "no_speech_prob": float(logprobs[opening, self._first_timestamp - 2].exp()),
        }


def _names_by_code() -> Mapping[str, str]:
    from transformers.models.whisper.tokenization_whisper import LANGUAGES

    return LANGUAGES


def _codes_by_name() -> Mapping[str, str]:
    return {name: code for code, name in _names_by_code().items()}
