"""`hf.Tokenizer` and `hf.Processor`: from texts, pictures and sound to a model's inputs."""

from typing import Any

import torch
from torch import Tensor, nn

from hetero.errors import ModuleError, SpecError
from hetero.modules.hf.loading import (
    configuration,
    load_processor,
    load_tokenizer,
    sentence_settings,
)
from hetero.modules.hf.media import MOST_SOUND_SECONDS, read_picture, read_sound
from hetero.modules.hf.uneven import joined

_NO_LIMIT = 1 << 31  # transformers gives a huge number where a tokenizer's files state none


class Tokenizer(nn.Module):
    """Texts, or pairs of texts, to a dict of tensors with a row for each, padded to the longest.

    Rows are cut only at `max_length`, or where the model's sentence-transformers files say. Each
    text, or the first of a pair, follows the one of `prompts` that `prompt_name` names.
    """

    def __init__(
        self,
        name: str,
        max_length: int | None = None,
        revision: str | None = None,
        prompts: dict[str, str] | None = None,
        prompt_name: str | None = None,
    ) -> None:
        super().__init__()
        self.prompts, self.prompt_name = prompts or {}, prompt_name
        if not (isinstance(self.prompts, dict) and {*map(type, self.prompts.values())} <= {str}):
            raise SpecError(f"prompts is {prompts!r:.60}; give texts by name, as {{query: 'q: '}}")
        if prompt_name is not None and prompt_name not in self.prompts:
            raise SpecError(f"prompt_name is {prompt_name!r:.60}; name one of its prompts")
        if max_length is not None and (type(max_length) is not int or max_length < 1):
            raise SpecError(f"max_length is {max_length!r:.60}; give a whole number above 0")
        self.tokenizer = load_tokenizer(name, revision)
        if self.tokenizer.pad_token is None:  # GPT-2 and its kin have none
            self.tokenizer.pad_token = self.tokenizer.eos_token or self.tokenizer.unk_token
        self._vocabulary = len(self.tokenizer)
        self.limit = min(int(self.tokenizer.model_max_length), _NO_LIMIT)
        settings = sentence_settings(name, revision)
        self._lowers = bool(settings and settings.get("do_lower_case"))
        if self._lowers and self.tokenizer.is_fast:
            self._lowers = False
            _lower_all_but_special_tokens(self.tokenizer.backend_tokenizer)
        self.max_length = max_length or (settings or {}).get("max_seq_length")
        if self.max_length is None and settings is not None:  # then that library cuts here
            positions = getattr(configuration(name, revision), "max_position_embeddings", 0)
            self.max_length = min(self.limit, positions) if positions > 0 else self.limit

    def forward(
        self,
        text: list[str],
        text_pair: list[str] | None = None,
        *,
        prompt_name: str | None = None,
        as_ids: bool = False,
    ) -> dict[str, Tensor]:
        """The keywords are a request's. With `as_ids`, a text is token ids with spaces between."""
        columns = [text] if text_pair is None else [text, text_pair]
        for texts in columns:
            if not (isinstance(texts, list) and texts and all(type(t) is str for t in texts)):
                raise ModuleError(
                    "hf.Tokenizer takes a list of at least one text; feed it an input whose "
                    "dtype is string"
                )
        if as_ids:
            rows = [self._checked_ids([*map(int, row.split())]) for row in text]
            padded = self.tokenizer.pad({"input_ids": rows}, return_attention_mask=True)
            return {key: torch.tensor(value) for key, value in padded.items()}
        if prompt := self.prompts.get(prompt_name or self.prompt_name or ""):
            columns[0] = [prompt + row for row in text]
        if self._lowers:
            columns = [[row.lower() for row in texts] for texts in columns]
        # One token more shows a text that is too long, and the others are not padded to its length.
        most, uncut = self.max_length or self.limit + 1, columns
        if text_pair is not None and self.tokenizer.is_fast:
            pairs = [self._shortened([*pair], most) for pair in zip(*columns, strict=True)]
            columns = [list(texts) for texts in zip(*pairs, strict=True)]
        options = {"padding": True, "truncation": True, "max_length": most}
        tokens = dict(
            self.tokenizer(*columns, return_tensors="pt", return_attention_mask=True, **options)
        )
        if self.max_length and tokens["input_ids"].shape[1] > self.max_length:
            raise ModuleError(f"a max_length of {most} cannot hold its special tokens; raise it")
        if self.max_length is None and tokens["input_ids"].shape[1] > self.limit:
            what = "text" if text_pair is None else "pair of texts"
            row = int(tokens["attention_mask"].sum(1).argmax())
            whole = self.tokenizer(*(texts[row] for texts in uncut), verbose=False)["input_ids"]
            raise ModuleError(
                f"{f'{what} {row}' if text[1:] else f'the {what}'} has more than the model's "
                f"{self.limit:,} tokens ({len(whole):,}); shorten it, or give a max_length to cut "
                "it at"
            )
        return tokens

    def prompt_length(self, prompt_name: str) -> int:
        """The tokens before a text's own, as sentence-transformers counts them."""
        if not self.prompts[prompt_name]:
            return 0
        ids = self([""], prompt_name=prompt_name)["input_ids"][0].tolist()
        return len(ids) - (ids[-1] in self.tokenizer.all_special_ids)

    def _shortened(self, pair: list[str], most: int) -> list[str]:
        """It gives the same `most` tokens, in memory that does not grow with both lengths' product.

        tokenizers joins each piece that it cuts off one text with each piece of the other. The
        longer text stays whole, since which one that is decides where an odd token goes.
        """
        if min(map(len, pair)) <= 4 * most:
            return pair
        options = {"add_special_tokens": False, "return_offsets_mapping": True, "verbose": False}
        spans = self.tokenizer(pair, **options)["offset_mapping"]
        at = int(len(spans[1]) < len(spans[0]))
        if len(spans[at]) > 4 * most:
            cuts_start = self.tokenizer.truncation_side == "left"
            start, end = spans[at][-2 * most if cuts_start else 2 * most]
            pair[at] = pair[at][start:] if cuts_start else pair[at][:end]
        return pair

    def _checked_ids(self, ids: list[int]) -> list[int]:
        """Some clients send the ids of another model's tokenizer, which lack this one's marks."""
        marks = self.tokenizer("")["input_ids"]
        ends = (ids[:at] + ids[len(ids) - len(marks) + at :] for at in range(len(marks) + 1))
        if marks not in ends or min(ids) < 0 or max(ids) >= self._vocabulary:
            raise ModuleError(
                f"these are not its token ids, which are below {self._vocabulary:,} and begin "
                f"or end with the special tokens {marks}; send the text itself"
            )
        if len(ids) > (most := self.max_length or self.limit):
            raise ModuleError(
                f"a text has {len(ids):,} token ids, and the model takes {most:,}; send fewer"
            )
        return ids


def _lower_all_but_special_tokens(backend: Any) -> None:
    from tokenizers import normalizers

    others = [] if backend.normalizer is None else [backend.normalizer]
    backend.normalizer = normalizers.Sequence([normalizers.Lowercase(), *others])


class Processor(nn.Module):
    """Files of pictures or of sound, whichever the model takes, to a dict of tensors.

    Each file is processed alone, and none is padded to another's size.
    """

    feeds_generation = False  # `fit_to_spec` tells it; Whisper then takes more than one window

    def __init__(
        self, name: str, revision: str | None = None, max_seconds: float = MOST_SOUND_SECONDS
    ) -> None:
        super().__init__()
        if type(max_seconds) not in (int, float) or not 0 < max_seconds <= MOST_SOUND_SECONDS:
            raise SpecError(
                f"max_seconds is {max_seconds!r:.60}; give a number above 0, up to "
                f"{MOST_SOUND_SECONDS}"
            )
        self.max_seconds = max_seconds
        whole = load_processor(name, revision)
        self.processor = getattr(whole, "image_processor", None) or getattr(
            whole, "feature_extractor", whole
        )
        self.rate = getattr(self.processor, "sampling_rate", None)
        if self.rate is None and not hasattr(self.processor, "preprocess"):
            raise SpecError("it takes neither pictures nor sound; use an hf.Tokenizer for text")

    def forward(self, files: list[bytes], *, with_seconds: bool = False) -> dict[str, Any]:
        """The transcription route asks for the sounds' lengths, which hf.Generate hands on."""
        if not (isinstance(files, list) and files and all(type(file) is bytes for file in files)):
            raise ModuleError(
                "hf.Processor takes a list of at least one file; feed it an input whose dtype is "
                "bytes"
            )
        contents = (self._read(files, index) for index in range(len(files)))
        return joined([self._process(content, with_seconds) for content in contents])

    @property
    def _takes_long_sound(self) -> bool:
        return self.feeds_generation and type(self.processor).__name__ == "WhisperFeatureExtractor"

    def _process(self, content: Any, with_seconds: bool) -> dict[str, Any]:
        if self.rate is None:
            return dict(self.processor(content, return_tensors="pt"))
        is_long = self._takes_long_sound and len(content) > self.processor.n_samples
        options = {"truncation": False, "padding": "longest"} if is_long else {}
        result = self.processor(content, sampling_rate=self.rate, return_tensors="pt", **options)
        return dict(result) | ({"seconds": [len(content) / self.rate]} if with_seconds else {})

    def _read(self, files: list[bytes], index: int) -> Any:
        try:
            if self.rate is None:
                return read_picture(files[index])
            most = MOST_SOUND_SECONDS if self._takes_long_sound else _most_seconds(self.processor)
            return read_sound(files[index], self.rate, min(most, self.max_seconds))
        except ModuleError as error:
            raise ModuleError(f"{f'file {index}' if files[1:] else 'the file'} {error}") from None


def _most_seconds(extractor: Any) -> float:
    """Those of Whisper, CLAP and AST would cut a longer clip off without a word."""
    if type(extractor).__name__ == "ASTFeatureExtractor":  # frames of 25 ms, one every 10 ms
        return (extractor.max_length - 1) * 0.010 + 0.025
    samples = getattr(extractor, "n_samples", None) or getattr(extractor, "nb_max_samples", None)
    return samples / extractor.sampling_rate if samples else MOST_SOUND_SECONDS
