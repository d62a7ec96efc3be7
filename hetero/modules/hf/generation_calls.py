"""The settings of one call of an `hf.Generate`, and what it tells while it lasts."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from hetero.modules.hf.answers import Answer, ChatSettings, Tell


class Keywords(dict[str, Any]):
    """For `generate`. One that is not given reads as the model has it."""

    def __init__(self, given: Mapping[str, Any], defaults: Any) -> None:
        super().__init__(given)
        self._defaults = defaults

    def __missing__(self, key: str) -> Any:
        return getattr(self._defaults, key, None)

    def changed(self, changes: Mapping[str, Any]) -> "Keywords":
        return Keywords({**self, **changes}, self._defaults)


class Call:
    """One `forward`'s keywords for each row, and for a chat each row's answer."""

    def __init__(self, keywords: Keywords, rows: int, tell: Tell) -> None:
        self.keywords = [keywords] * rows
        self.chat = ChatSettings()
        self.answers: list[Answer] = []
        self._tell = tell

    def report(self) -> None:
        if self.answers:
            self._tell([answer.piece() for answer in self.answers], False)

    def finish(self) -> None:
        if self.answers:
            self._tell([answer.last_piece() for answer in self.answers], True)

    def follower(self, rows: list[int]) -> Any:
        """A stopping criterion for `generate`, which gives these rows' answers their tokens."""

        def follow(ids: Tensor, scores: Tensor, **_: Any) -> Tensor:
            pairs = zip(rows, ids[:, -1].tolist(), strict=False)
            ended = [self.answers[row].add(token) for row, token in pairs]
            self.report()
            return torch.tensor(ended or [False] * len(ids), device=ids.device)

        return follow
