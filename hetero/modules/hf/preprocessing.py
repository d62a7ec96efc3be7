"""`hf.Tokenizer` and `hf.Processor`: from texts, pictures and sound to a model's inputs."""

from typing import Any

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

    Rows are cut only at `max_length`, or where the model's sentence-transformers files say.
    """

    def __init__(
        self, name: str, max_length: int | None = None, revision: str | None = None
    ) -> None:
        super().__init__()
        if max_length is not None and (type(max_length) is not int or max_length < 1):
            raise SpecError(f"max_length is {max_length!r:.60}; give a whole number above 0")
        self.tokenizer = load_tokenizer(name, revision)
        if self.tokenizer.pad_token is None:  # GPT-2 and its kin have none
            self.tokenizer.pad_token = self.tokenizer.eos_token or self.tokenizer.unk_token
        self._limit = min(int(self.tokenizer.model_max_length), _NO_LIMIT)
        settings = sentence_settings(name, revision)
        self._lowers = bool(settings and settings.get("do_lower_case"))
        self.max_length = max_length or (settings or {}).get("max_seq_length")
        if self.max_length is None and settings is not None:  # then that library cuts here
            positions = getattr(configuration(name, revision), "max_position_embeddings", 0)
            self.max_length = min(self._limit, positions) if positions > 0 else self._limit

    def forward(self, text: list[str], text_pair: list[str] | None = None) -> dict[str, Tensor]:
        columns = [text] if text_pair is None else [text, text_pair]
        for texts in columns:
            if not (isinstance(texts, list) and texts and all(type(t) is str for t in texts)):
                raise ModuleError(
                    "hf.Tokenizer takes a list of at least one text; feed it an input whose "
                    "dtype is string"
                )
        if self._lowers:
            columns = [[row.lower() for row in texts] for texts in columns]
        # One token more shows a text that is too long, and the others are not padded to its length.
        most = self.max_length or self._limit + 1
        options = {"padding": True, "truncation": True, "max_length": most}
        tokens = dict(
            self.tokenizer(*columns, return_tensors="pt", return_attention_mask=True, **options)
        )
        if self.max_length and tokens["input_ids"].shape[1] > self.max_length:
            raise ModuleError(f"a max_length of {most} cannot hold its special tokens; raise it")
        if self.max_length is None and tokens["input_ids"].shape[1] > self._limit:
            what = "text" if text_pair is None else "pair of texts"
            row = int(tokens["attention_mask"].sum(1).argmax())
            raise ModuleError(
                f"{f'{what} {row}' if text[1:] else f'the {what}'} has more than the model's "
                f"{self._limit:,} tokens; shorten it, or give a max_length to cut it at"
            )
        return tokens


class Processor(nn.Module):
    """Files of pictures or of sound, whichever the model takes, to a dict of tensors.

    Each file is processed alone, and none is padded to another's size.
    """

    def __init__(self, name: str, revision: str | None = None) -> None:
        super().__init__()
        whole = load_processor(name, revision)
        self.processor = getattr(whole, "image_processor", None) or getattr(
            whole, "feature_extractor", whole
        )
        self.rate = getattr(self.processor, "sampling_rate", None)
        if self.rate is None and not hasattr(self.processor, "preprocess"):
            raise SpecError("it takes neither pictures nor sound; use an hf.Tokenizer for text")

    def forward(self, files: list[bytes]) -> dict[str, Any]:
        if not (isinstance(files, list) and files and all(type(file) is bytes for file in files)):
            raise ModuleError(
                "hf.Processor takes a list of at least one file; feed it an input whose dtype is "
                "bytes"
            )
        options = {} if self.rate is None else {"sampling_rate": self.rate}
        return joined(
            [
                dict(self.processor(self._read(files, index), return_tensors="pt", **options))
                for index in range(len(files))
            ]
        )

    def _read(self, files: list[bytes], index: int) -> Any:
        try:
            if self.rate is None:
                return read_picture(files[index])
            return read_sound(files[index], self.rate, _most_seconds(self.processor))
        except ModuleError as error:
            raise ModuleError(f"{f'file {index}' if files[1:] else 'the file'} {error}") from None


def _most_seconds(extractor: Any) -> float:
    """Those of Whisper, CLAP and AST would cut a longer clip off without a word."""
    if type(extractor).__name__ == "ASTFeatureExtractor":  # frames of 25 ms, one every 10 ms
        return (extractor.max_length - 1) * 0.010 + 0.025
    samples = getattr(extractor, "n_samples", None) or getattr(extractor, "nb_max_samples", None)
    return samples / extractor.sampling_rate if samples else MOST_SOUND_SECONDS
