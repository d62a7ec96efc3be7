"""The built-in operations, alone and across actors, against PyTorch's own."""

import pytest
import torch
from torch.testing import assert_close

import hetero
from hetero.modules.builtin import operations as builtin

# A module's type and args, its inputs, and the same thing in plain PyTorch.
CASES = {
    "scaled": ("Scale", {"factor": -2}, "x", lambda x: x * -2),
    "added": ("Add", {}, "x column x", lambda a, b, c: a + b + c),
    "multiplied": ("Mul", {}, "x column", torch.mul),
    "joined": ("Concat", {"dim": 1}, "x column", lambda *parts: torch.cat(parts, 1)),
    "cast": ("Cast", {"dtype": "float64"}, "x", torch.Tensor.double),
    "narrowed": ("Cast", {"to": "bfloat16"}, "x", torch.Tensor.bfloat16),
    "expanded": ("Expand", {"size": [2, -1, 3]}, "column", lambda c: c.expand(2, -1, 3)),
    "expanded_as": ("ExpandAs", {}, "column x", torch.Tensor.expand_as),
    "viewed": ("View", {"shape": [-1, 2, 3]}, "x", lambda x: x.view(-1, 2, 3)),
    "viewed_as": ("ViewAs", {}, "x other", torch.Tensor.view_as),
    "repeated": ("Repeat", {"repeats": [2, 1, 2]}, "x", lambda x: x.repeat(2, 1, 2)),
    "permuted": ("Permute", {"dims": [1, 0]}, "x", lambda x: x.permute(1, 0)),
    "split": ("Split", {"split_size": [1, 5], "dim": 1}, "x", lambda x: x.split([1, 5], 1)),
    "chunked": ("Chunk", {"chunks": 2, "dim": -1}, "x", lambda x: x.chunk(2, -1)),
}
SHAPES = {"x": (4, 6), "column": (4, 1), "other": (3, 8)}


@pytest.fixture
def inputs():
    torch.manual_seed(0)
    return {name: torch.randn(shape, requires_grad=True) for name, shape in SHAPES.items()}


def assert_same_values_and_gradients(actual, expected, inputs):
    assert_close(actual, expected)
    actual, expected = (r if isinstance(r, tuple) else (r,) for r in (actual, expected))
    upstream = [torch.randn_like(piece) for piece in expected]
    gradients = (
        torch.autograd.grad(pieces, list(inputs.values()), upstream, allow_unused=True)
        for pieces in (actual, expected)
    )
    assert_close(*gradients)


@pytest.mark.parametrize(("kind", "args", "names", "plain"), CASES.values(), ids=CASES)
def test_each_operation(inputs, kind, args, names, plain):
    arguments = [inputs[name] for name in names.split()]
    result = getattr(builtin, kind)(**args)(*arguments)
    assert_same_values_and_gradients(result, plain(*arguments), inputs)


def test_each_operation_across_actors(ray_cluster, inputs):
    """Each input reaches the operations, and each result leaves them, through another actor."""
    modules = [
        {"name": f"{name}_in", "type": "Identity", "inputs": [name], "device": "cpu"}
        for name in SHAPES
    ]
    for name, (kind, args, names, _) in CASES.items():
        sources = [f"{source}_in" for source in names.split()]
        last = f"{name}.1" if kind in ("Split", "Chunk") else name
        modules += [
            {"name": name, "type": kind, "args": args, "inputs": sources, "device": "cuda"},
            {"name": f"{name}_out", "type": "Tanh", "inputs": [last], "device": "cpu"},
        ]
    spec = {
        "name": "shapes",
        "fallback": "cpu",
        "inputs": {
            name: {"dtype": "float32", "shape": list(size)} for name, size in SHAPES.items()
        },
        "modules": modules,
        "outputs": [*CASES, *(f"{name}_out" for name in CASES)],
    }
    with hetero.Pipeline(spec) as pipeline:
        assert len({worker["pid"] for worker in pipeline.workers()}) == 2
        for name, (_, _, names, plain) in CASES.items():
            arguments = [inputs[source] for source in names.split()]
            assert_same_values_and_gradients(pipeline(**inputs)[name], plain(*arguments), inputs)
            result = plain(*arguments)
            expected = (result[1] if isinstance(result, tuple) else result).float().tanh()
            assert_same_values_and_gradients(pipeline(**inputs)[f"{name}_out"], expected, inputs)


@pytest.mark.parametrize(
    ("kind", "names", "value", "printed"),
    [
        ("View", "size shape sizes", -1, "View(size=(-1,))"),
        ("Repeat", "repeats size sizes", [2, 1], "Repeat(repeats=(2, 1))"),
        ("Permute", "dims axes", [1, 0], "Permute(dims=(1, 0))"),
        ("Split", "split_size split_size_or_sections size sizes", 2, "Split(split_size=2, dim=0)"),
        ("Cast", "dtype to", "torch.LongTensor", "Cast(dtype=torch.int64)"),
    ],
)
def test_an_argument_goes_by_any_of_its_names(kind, names, value, printed):
    assert {repr(getattr(builtin, kind)(**{name: value})) for name in names.split()} == {printed}


def test_view_takes_any_strides_and_cast_takes_integers():
    x = torch.arange(6).view(2, 3).T
    assert_close(builtin.Cast("float16")(builtin.View(-1)(x)), x.flatten().half())


def test_operands_may_be_named_or_come_as_a_tuple(inputs):
    x = inputs["x"]
    assert_close(builtin.Concat(1)(builtin.Chunk(3, 1)(x)), x)
    assert_close(builtin.Add()(left=x, right=x), 2 * x)


@pytest.mark.parametrize(
    ("kind", "args", "message"),
    [
        ("View", {}, "View needs the argument 'size'"),
        ("View", {"size": [1], "shape": [1]}, "both 'size' and 'shape'"),
        ("Expand", {"shape": [2.5]}, "'shape' takes whole numbers.*2.5"),
        ("Repeat", {"repeats": [-1]}, "at least 0"),
        ("Split", {"split_size": 0}, "at least 1"),
        ("Chunk", {"chunks": True}, "'chunks' takes whole numbers"),
        ("Concat", {"dim": "rows"}, "'dim' takes whole numbers"),
        ("Scale", {"factor": "2"}, "'factor' must be a number"),
        ("Cast", {"dtype": "flaot16"}, "did you mean 'float16'"),
        ("Cast", {"to": "cuda"}, "is a device, not a type"),
    ],
)
def test_a_bad_argument_is_named(kind, args, message):
    with pytest.raises(hetero.HeteroError, match=message):
        getattr(builtin, kind)(**args)
