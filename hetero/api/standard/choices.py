"""A request's choices while its pipeline generates them.

The run never waits for the client: its pieces add to each choice's text, and whoever answers takes
what is new when it can. A run that is repeated, after a lost worker, writes the text again.
"""

import asyncio
import re
import time
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from msgspec.structs import replace

from hetero.api.request import Request
from hetero.api.standard.texts import Keywords, misfit
from hetero.errors import InputError, ModuleError, WorkerLostError
from hetero.modules.hf.answers import ChatSettings, Piece, before_stop
from hetero.pipeline.running.inference import Extras
from hetero.service.served_pipeline import ServedPipeline
from hetero.spec import ModuleSpec, PipelineSpec
from hetero.spec.tasks import task_inputs, task_modules

_TOO_LONG = re.compile(r"more than (the model's|the cache's|a max_length of) [\d,]+ (tok|pos)")
_WITHOUT_GENERATOR = Piece(0, 0, "", 0, 0, "stop")


@dataclass
class Choice:
    text: str = ""
    sent: str = ""  # to the client
    latest: Piece = _WITHOUT_GENERATOR
    most_tokens: int = 0

    def take_new_text(self, is_final: bool) -> str:
        if self.text.startswith(self.sent):
            new, self.sent = self.text[len(self.sent) :], self.text
            return new
        if is_final or not self.sent.startswith(self.text):
            raise WorkerLostError(
                "the generation had to be repeated, and its text came out otherwise; call again"
            )
        return ""


class Choices:
    """It takes a place in the pipeline's queue at once, and holds it until its run ends."""

    def __init__(
        self,
        request: Request,
        served: ServedPipeline,
        prompts: list[Any],
        settings: ChatSettings,
        keywords: Keywords,
    ) -> None:
        """`keywords` are for the modules before the model."""
        spec, settings = served.spec, replace(settings, prompts=len(prompts))
        self._served, self._settings, self._started = served, settings, request.started
        self._generator = next(reversed(task_modules(spec, "hf.Generate")), None)
        self._decoders = task_modules(spec, "hf.Decode")
        self._is_live = _ends_in_its_own_text(spec, self._generator)
        self._has_first_token = False
        self._changed = asyncio.Event()
        self._check_honoured()
        if self._generator is not None:
            keywords = keywords | {self._generator.name: {"chat": settings}}
            keywords |= {decoder.name: {"stop": settings.stop} for decoder in self._decoders}
        rows = [prompt for prompt in prompts for _ in range(settings.choices)]
        self.choices = [Choice() for _ in rows]
        (self._input,) = task_inputs(spec)
        self._task = served.start_admitted(self._run(rows, Extras.of((), keywords)))
        self._task.add_done_callback(lambda _: self._changed.set())

    @property
    def usage(self) -> dict[str, int]:
        firsts = self.choices[:: self._settings.choices]
        read = sum(choice.latest.prompt_tokens for choice in firsts)
        made = sum(choice.latest.tokens for choice in self.choices)
        return {"prompt_tokens": read, "completion_tokens": made, "total_tokens": read + made}

    async def wait_for_news(self) -> bool:
        """True once all have ended. It raises what the run has raised."""
        await self._changed.wait()
        self._changed.clear()
        if self._task.done():
            self._task.result()
        return self._task.done()

    async def wait_for_end(self) -> None:
        await self._task

    def close(self) -> None:
        """Whatever is still being generated leaves."""
        if not self._task.cancel() and not self._task.cancelled():
            self._task.exception()  # which nobody may have waited for

    def _check_honoured(self) -> None:
        name, settings = self._served.name, self._settings
        if settings.tools and not self._is_live:
            raise InputError(
                f"pipeline '{name}' does not end in the hf.Decode of its hf.Generate, so calls of "
                "tools cannot be read from its text; leave `tools` out",
                "tools",
            )
        others = ("frequency_penalty", "presence_penalty", "logit_bias")
        given = [*settings.keywords, *(key for key in others if getattr(settings, key))]
        if given and self._generator is None:
            key = given[0].replace("_new", "")
            raise InputError(
                f"pipeline '{name}' has no hf.Generate to honour '{key}'; drop it", key
            )

    async def _run(self, rows: list[Any], extras: Extras) -> None:
        served, spec = self._served, self._served.spec
        on_piece = self._on_piece if self._generator else None
        try:
            results = await served.infer_admitted(
                {self._input: rows}, spec.outputs[:1], self._started, extras, on_piece
            )
        except ModuleError as error:
            if _TOO_LONG.search(str(error)):
                raise _TooLong(str(error), self._input) from None
            raise
        served.usage.prompt_tokens += self.usage["prompt_tokens"]
        if not self._is_live:
            for choice, text in zip(self.choices, self._texts_in(results), strict=True):
                is_cut = self._generator and self._decoders
                choice.text = text if is_cut else before_stop(text, self._settings.stop)

    def _texts_in(self, results: Mapping[str, Any]) -> list[str]:
        texts = results[self._served.spec.outputs[0]]
        if not (isinstance(texts, list) and [*map(type, texts)] == [str] * len(self.choices)):
            raise misfit(self._served.spec, "is not a text for each row")
        return texts

    def _on_piece(self, piece: Piece) -> None:
        if piece.row >= len(self.choices):  # a step of the user's has made more rows
            return
        choice, usage = self.choices[piece.row], self._served.usage
        choice.latest = piece
        if self._is_live:
            choice.text = choice.text[: piece.offset] + piece.text
        if piece.tokens > choice.most_tokens:
            usage.record_tokens(piece.tokens - choice.most_tokens)
            choice.most_tokens = piece.tokens
            if not self._has_first_token:
                self._has_first_token = True
                usage.record_first_token(time.monotonic() - self._started)
        self._changed.set()


class _TooLong(InputError):
    code = "context_length_exceeded"  # by which OpenAI's clients know to shorten a conversation


def _ends_in_its_own_text(spec: PipelineSpec, generator: ModuleSpec | None) -> bool:
    """Otherwise a later step may change any of the text, so none is shown before it has."""
    last = next((module for module in spec.modules if module.name == spec.outputs[0]), None)
    if not (generator and last and last.type == "hf.Decode"):
        return False
    same_tokenizer = all(last.args.get(k) == generator.args.get(k) for k in ("name", "revision"))
    return same_tokenizer and last.references == (generator.name,)
