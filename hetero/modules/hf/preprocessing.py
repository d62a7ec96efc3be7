"""`hf.Tokenizer` and `hf.Processor`: from texts, pictures and sound to a model's inputs."""

from typing import Any

import torch
from torch import Tensor, nn

from hetero.errors import ModuleError, SpecError
from hetero.modules.hf.loading import import_transformers, load_tokenizer
from hetero.modules.media import MOST_SOUND_SECONDS, read_picture, read_sound


class Tokenizer(nn.Module):
    """Texts, or pairs of texts, to a dict of tensors with one row for each.

    Rows are cut at `max_length` tokens, by default the model's limit, and padded to the longest.
    """

    def __init__(self, name: str, max_length: int | None = None) -> None:
        super().__init__()
        if max_length is not None and (type(max_length) is not int or max_length < 1):
            raise SpecError(f"max_length is {max_length!r:.60}; give a whole number above 0")
        self.tokenizer = load_tokenizer(name)
        if self.tokenizer.pad_token is None:  # GPT-2 and its kin have none
            self.tokenizer.pad_token = self.tokenizer.eos_token
        self.max_length = max_length

    def forward(self, text: list[str], text_pair: list[str] | None = None) -> dict[str, Tensor]:
        for texts in [text] if text_pair is None else [text, text_pair]:
            if not (isinstance(texts, list) and texts and all(type(t) is str for t in texts)):
                raise ModuleError(
                    "hf.Tokenizer takes a list of at least one text; feed it an input whose "
                    "dtype is string"
                )
        options = {"padding": True, "truncation": True, "max_length": self.max_length}
        return dict(self.tokenizer(text, text_pair, return_tensors="pt", **options))


class Processor(nn.Module):
    """Files of pictures or of sound, whichever the model takes, to a dict of tensors."""

    def __init__(self, name: str) -> None:
        super().__init__()
        whole = import_transformers().AutoProcessor.from_pretrained(name, trust_remote_code=False)
        self.processor = getattr(whole, "image_processor", None) or getattr(
            whole, "feature_extractor", whole
        )
        self.rate = getattr(self.processor, "sampling_rate", None)
        if self.rate is None and not hasattr(self.processor, "preprocess"):
            raise SpecError("it takes neither pictures nor sound; use an hf.Tokenizer for text")

    def forward(self, files: list[bytes]) -> dict[str, Tensor]:
        if not (isinstance(files, list) and files and all(type(each) is bytes for each in files)):
            raise ModuleError(
                "hf.Processor takes a list of at least one file; feed it an input whose dtype is "
                "bytes"
            )
        # A generator, so that only one picture at a time is held at its full size.
        decoded = (self._read(files, index) for index in range(len(files)))
        if self.rate is None and not getattr(self.processor, "do_pad", False):
            return _joined([self.processor(each, return_tensors="pt") for each in decoded])
        if self.rate is None:
            return dict(self.processor(list(decoded), return_tensors="pt"))
        padding = "max_length" if hasattr(self.processor, "n_samples") else "longest"
        options = {"sampling_rate": self.rate, "padding": padding, "return_tensors": "pt"}
        return dict(self.processor(list(decoded), **options))

    def _read(self, files: list[bytes], index: int) -> Any:
        try:
            if self.rate is None:
                return read_picture(files[index])
            # Whisper's processor would cut a longer clip off without a word.
            most = getattr(self.processor, "n_samples", MOST_SOUND_SECONDS * self.rate)
            return read_sound(files[index], self.rate, most / self.rate)
        except ModuleError as error:
            raise ModuleError(f"{f'file {index}' if files[1:] else 'the file'} {error}") from None


def _joined(parts: list[Any]) -> dict[str, Tensor]:
    return {key: torch.cat([part[key] for part in parts]) for key in parts[0]}
