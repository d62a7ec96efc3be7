"""The plan's check that a pipeline fits its `task`."""

import pytest

from hetero.errors import SpecError
from hetero.modules import Blueprint
from hetero.spec import load_spec


@pytest.mark.parametrize(
    ("example", "fields"),
    [("embed", {"task": "embeddings"}), ("transcribe", {"task": "transcription"})],
)
def test_the_examples_fit(example, fields):
    assert Blueprint(load_spec(f"examples/{example}.yaml", **fields)).check() is None


@pytest.mark.parametrize(
    ("example", "fields", "message"),
    [
        ("embed", {"task": "translation"}, "expected 'embeddings'"),
        ("embed", {"alias": "mine"}, "add a task"),
        ("embed", {"task": "rerank"}, "two string inputs"),
        ("embed", {"task": "chat"}, "'embedding' gives vectors"),
        ("embed", {"task": "embeddings", "outputs": "encoder"}, "gives a dict"),
        ("embed", {"task": "embeddings", "outputs": "encoder.last_hidden_state"}, "each token"),
        ("digits", {"task": "embeddings"}, r"needs 'pixels' \(float32\)"),
        ("complete", {"task": "embeddings"}, "gives texts"),
        ("transcribe", {"task": "transcription", "outputs": "tokens"}, "gives token ids"),
    ],
)
def test_a_misfit_is_refused(example, fields, message):
    with pytest.raises(SpecError, match=message) as caught:
        Blueprint(load_spec(f"examples/{example}.yaml", **fields)).check()
    assert caught.value.field in fields
