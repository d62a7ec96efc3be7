import json

import pytest
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st

from hetero.errors import SpecError, TooLargeError, UnreadableError, UserError
from hetero.spec import load_spec, parse_spec
from tests.spec.test_fields import DIGITS

TEXT = DIGITS.read_text()
AS_SAVED = {
    "BOM": TEXT.encode("utf-8-sig"),
    "UTF-16": TEXT.encode("utf-16"),
    "UTF-16 with no BOM": TEXT.encode("utf-16-be"),
    "CRLF": TEXT.replace("\n", "\r\n").encode(),
    "exponents": TEXT.replace("0.003", "3e-3").replace("0.0625", "625E-4").encode(),
    "CUDA": TEXT.replace("device: cuda", "device: CUDA").encode(),
    "gpu": TEXT.replace("device: cuda", "device: gpu").encode(),
    "torch names": TEXT.replace("Linear", "torch.nn.Linear").replace("float64", "double").encode(),
    "no-break spaces": TEXT.replace(": ", ":\N{NO-BREAK SPACE}").encode(),
    "JSON with tabs": json.dumps(yaml.safe_load(TEXT), indent="\t").encode("utf-8-sig"),
}


@pytest.mark.parametrize("variant", AS_SAVED)
def test_a_spec_as_people_save_it_is_the_clean_one(variant, tmp_path):
    (tmp_path / "spec.yaml").write_bytes(AS_SAVED[variant])
    assert load_spec(tmp_path / "spec.yaml") == parse_spec(AS_SAVED[variant]) == load_spec(DIGITS)


def with_args(args):
    return f"inputs: {{x: }}\nmodules:\n  - name: a\n    type: T\n    args: {args}\n".encode()


@pytest.mark.parametrize(
    ("written", "value"),
    [
        ("1e-3", 0.001),
        ("010", 10),
        ("1_000", 1000),
        ("-.inf", -float("inf")),
        ("1:30", "1:30"),
        ("2024-01-02", "2024-01-02"),
        ("'1e-3'", "1e-3"),
        ("no", False),
    ],
)
def test_scalars_mean_what_they_look_like(written, value):
    read = parse_spec(with_args(f"\n      key: {written}")).modules[0].args["key"]
    assert (read, type(read)) == (value, type(value))


def test_anchors_and_merges_work():
    spec = parse_spec(with_args("{a: &base {p: 1, q: 2}, b: {<<: *base, q: 3}}"))
    assert spec.modules[0].args["b"] == {"p": 1, "q": 3}


def test_weights_are_relative_to_the_spec(tmp_path):
    (tmp_path / "spec.yaml").write_text(TEXT + "weights: w.safetensors\n")
    assert load_spec(tmp_path / "spec.yaml").weights == str(tmp_path / "w.safetensors")


LAUGHS = ", ".join(f"l{i + 1}: &l{i + 1} [{', '.join([f'*l{i}'] * 9)}]" for i in range(9))
BAD = {
    "repeated YAML key": (with_args("{k: 1, k: 2}"), SpecError, "line 5, column 18: the key 'k'"),
    "repeated JSON key": (b'{"name": "a", "name": "b"}', SpecError, "'name' is repeated"),
    "tab": (b"inputs:\n\tx: {}", UnreadableError, "line 2.*spaces, not tabs"),
    "unclosed": (b"modules: [a", UnreadableError, "not valid YAML or JSON"),
    "Latin-1": ("\nname: é".encode("latin-1"), UnreadableError, "line 2.*UTF-8"),
    "Python tag": (with_args("!!python/name:os.getcwd"), UnreadableError, "constructor"),
    "bytes": (with_args("{k: !!binary aGk=}"), UnreadableError, "constructor"),
    "huge integer": (with_args(f"{{k: {'9' * 5000}}}"), UnreadableError, "digits"),
    "half a character": (rb'{"name": "\ud800"}', UnreadableError, "half of a character"),
    "empty": (b"# nothing\n", SpecError, "empty"),
    "a list": (b"[1]", SpecError, "write a map"),
    "deep JSON": (b"[" * 100_000, TooLargeError, "nested"),
    "deep YAML": (b"a: " + b"[" * 100_000, TooLargeError, "nested"),
    "aliases of aliases": (with_args(f"{{l0: &l0 [0], {LAUGHS}}}"), TooLargeError, "aliases"),
    "alias within itself": (with_args("&a {k: *a}"), SpecError, "inside"),
}


@pytest.mark.parametrize("case", BAD)
def test_a_bad_document_is_refused_by_cause(case):
    data, error, pattern = BAD[case]
    with pytest.raises(error, match=pattern):
        parse_spec(data)


def test_limits_can_be_lowered():
    data = with_args("{a: &a [[1]], b: *a, c: *a}")
    assert parse_spec(data, max_depth=6, max_aliases=2).modules[0].args["c"] == [[1]]
    for limit in ({"max_depth": 5}, {"max_aliases": 1}):
        with pytest.raises(TooLargeError):
            parse_spec(data, **limit)


def test_errors_name_the_file(tmp_path):
    path = tmp_path / "spec.yaml"
    with pytest.raises(UnreadableError, match=r"spec\.yaml: cannot be read"):
        load_spec(path)
    path.write_text(TEXT.replace("seed:", "sead:"))
    with pytest.raises(SpecError, match=r"spec\.yaml: sead: .*'seed'"):
        load_spec(path)


SPLICES = st.sampled_from([*"{}[]:,-&*!?|#'\"\n\t .0", "", "null", "~", "\0", "<<", "!!int ", "? "])


@settings(max_examples=300, deadline=None, derandomize=True)
@given(st.lists(st.tuples(st.integers(0, len(TEXT)), st.integers(0, 12), SPLICES), max_size=3))
def test_a_damaged_spec_is_valid_or_a_user_error(edits):
    text = TEXT
    for start, length, splice in edits:
        text = text[:start] + splice + text[start + length :]
    try:
        spec = parse_spec(text.encode())
    except UserError as error:
        assert "\n" not in str(error)
    else:
        assert load_spec(spec.model_dump(mode="json")) == spec
