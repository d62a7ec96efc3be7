import sys

import pytest
import torch

from hetero.errors import SpecError
from hetero.modules import Blueprint, Invocation, build, resolve
from hetero.modules.analysis.families import ELEMENTWISE
from hetero.modules.rows.independence import Finding, RowAnalysis
from hetero.spec import load_spec
from tests.modules.test_building import CUSTOM


def module(type_name, inputs=None, **args):
    return {"type": type_name, "inputs": inputs, "args": args}


def linear(width, out=3):
    return module("Linear", in_features=width, out_features=out)


def blueprint(shapes, *modules, **fields):
    """The inputs are x, y and z, and a shape given as a tuple is of integers."""
    inputs = {
        name: {"shape": shape, "dtype": "int64" if isinstance(shape, tuple) else "float32"}
        for name, shape in zip("xyz", shapes, strict=False)
    }
    named = [{"name": f"m{index}", **each} for index, each in enumerate(modules)]
    named[0]["inputs"] = named[0]["inputs"] or list(inputs)
    return Blueprint(load_spec({"inputs": inputs, "modules": named, **fields}))


CONV = module("Conv2d", in_channels=3, out_channels=2, kernel_size=3)
LSTM = module("LSTM", input_size=4, hidden_size=5)
TABLE = module("Embedding", num_embeddings=9, embedding_dim=2)
LOSSES = ["MSELoss", "L1Loss", "SmoothL1Loss", "HuberLoss", "BCELoss", "BCEWithLogitsLoss"]
VALID = [
    *(([[2, 4]], module(kind.__name__)) for kind in ELEMENTWISE if "torch" in kind.__module__),
    *(([[2, 4], [2, 4]], module(kind)) for kind in [*LOSSES, "Add", "Mul", "Concat"]),
    ([[2, 4], [2, 4]], module("MSELoss", reduction="none")),
    ([[2, 4], [4]], module("Add")),
    ([[2, 4], [2, 3]], module("Concat", dim=-1)),
    ([[2, 4], (2,)], module("CrossEntropyLoss")),
    ([[2, 4], (2,)], module("NLLLoss", reduction="none")),
    ([[2, 4], [2, 3]], module("Bilinear", in1_features=4, in2_features=3, out_features=5)),
    ([[2, 4], (1, 4)], module("ViewAs") | {"inputs": {"other": "x", "input": "x"}}),
    ([[2, 3, 4]] * 3, module("MultiheadAttention", embed_dim=4, num_heads=2)),
    ([[2, 3, 4]], module("TransformerEncoderLayer", d_model=4, nhead=2, batch_first=True)),
    ([[2, 4]], linear(4)),
    ([[4]], linear(4)),
    ([[2, 4]], module("Softmax", dim=1)),
    ([[2, 4]], module("LayerNorm", normalized_shape=[2, 4])),
    ([[2, 4]], module("BatchNorm1d", num_features=4)),
    ([[2, 4]], module("L1Cost") | {"dtype": "bfloat16", "cast_out": False}),
    ([[2, 4]], module("L1Penalty", weight=1)),
    ([[2, 4]], module("Scale", factor=2) | {"dtype": "float64"}),
    ([(2, 4)], module("Scale", factor=0.5)),
    ([[2, 4]], module("Cast", dtype="int8")),
    ([[2, 8]], module("View", shape=[4, 4])),
    ([[7, 2]], module("Split", sizes=[3, 4])),
    ([[1, 4]], module("Expand", size=[5, 4])),
    ([[6, 4]], module("Unflatten", dim=0, unflattened_size=[2, 3])),
    ([(2, 4)], TABLE),
    ([(2, 4)], module("Embedding", num_embeddings=9, embedding_dim=2, max_norm=1.0)),
    ([(2, 4)], module("EmbeddingBag", num_embeddings=9, embedding_dim=2)),
    ([[2, 3, 5, 5]], CONV),
    ([[3, 5, 5]], CONV),
    ([[2, 3, 4, 4, 4]], module("MaxPool3d", kernel_size=2)),
    ([[2, 3, 4]], module("Upsample", scale_factor=2)),
    ([[2, 3, 4]], LSTM),
    ([[3, 4]], module("GRU", input_size=4, hidden_size=5, bidirectional=True)),
    (
        [[2, 3, 4]],
        module("LSTM", input_size=4, hidden_size=5, proj_size=2, num_layers=2, batch_first=True),
    ),
]


def leaves(value, reference):
    if isinstance(value, torch.Tensor):
        return {reference: value}
    parts = [leaves(part, f"{reference}.{index}") for index, part in enumerate(value)]
    return {key: leaf for part in parts for key, leaf in part.items()}


@pytest.mark.parametrize(("shapes", "written"), VALID, ids=[case[1]["type"] for case in VALID])
def test_a_valid_module_passes_and_is_told_as_pytorch_computes_it(shapes, written):
    spec = blueprint(shapes, written).spec
    (only,) = spec.modules
    values = {
        name: torch.ones(declared.shape, dtype=getattr(torch, declared.dtype))
        for name, declared in spec.inputs.items()
    }
    real = build(only, resolve(only), seed=0, dtype="float32")
    arguments = [values[reference] for reference in only.references]
    results = leaves(Invocation(only, torch.float32).call(real, arguments), "m0")

    assert blueprint(shapes, written, outputs=list(results)).outputs() == {
        reference: (str(tensor.dtype).removeprefix("torch."), tuple(tensor.shape))
        for reference, tensor in results.items()
    }
    # Sizes that suit it exist, so freeing any one dimension must not get it refused.
    for free in [None, *range(len(shapes[0]))]:
        for freed in ([0], range(len(shapes))):
            loose = [
                type(shape)(-1 if dim == free and i in freed else n for dim, n in enumerate(shape))
                for i, shape in enumerate(shapes)
            ]
            blueprint(loose, written, outputs=list(results)).check()


WRONG = {
    "width": ([[-1, 4]], [linear(4), module("ReLU"), linear(5)], r"m2: .*'m1' .*\[-1, 3\]"),
    "channels": ([[-1, 4, 8, 8]], [CONV], r"m0: Conv2d\(in_channels=3.*\[-1, 4, 8, 8\]"),
    "broadcast": ([[-1, 4], [-1, 3]], [module("Add")], "m0: .*'x' .* and 'y'"),
    "concat": ([[-1, 4], [-1, 3]], [module("Concat")], "m0: Concat"),
    "target": ([[-1, 4], [-1, 3]], [module("MSELoss")], "m0: MSELoss"),
    "fixed view": ([[3, 4]], [module("View", shape=[5, -1])], "m0: View"),
    "permute": ([[-1, 4]], [module("Permute", dims=[0, 2, 1])], "m0: Permute"),
    "integers": ([(-1, 4)], [linear(4)], "m0.inputs: .*int64.*put a Cast"),
    "float ids": ([[-1]], [TABLE], "m0: Embedding.*float32"),
    "integer cost": ([(-1, 4)], [module("L1Cost")], "m0: L1Cost.*int64"),
    "no cast": ([[-1, 4]], [linear(4) | {"dtype": "half", "cast_in": False}], "m0.*cast_in"),
    "arity": ([None], [module("MSELoss")], r"m0.inputs: MSELoss takes \(input, target\)"),
    "keyword": ([None], [module(f"{CUSTOM}:Raises", {"y": "x"})], r"m0.inputs: .*takes \(x\)"),
    "tuple": ([[-1, 2, 4]], [LSTM, linear(5)], "m1: .*such as 'm0.0'"),
    "pick": ([[-1, 2, 4]], [LSTM, module("ReLU", "m0.2")], "m1.inputs: .*only 0, 1"),
}


@pytest.mark.parametrize("case", WRONG)
def test_a_sure_fault_is_refused_by_name(case):
    shapes, modules, pattern = WRONG[case]
    with pytest.raises(SpecError, match=rf"^modules\.{pattern}"):
        blueprint(shapes, *modules).check()


@pytest.mark.parametrize(
    ("fields", "pattern"),
    [
        ({"loss": "m0"}, r"loss\.m0: .*\[-1, 3\]\) is not a scalar"),
        ({"outputs": "m0.0"}, "outputs: .*no parts"),
        ({"inputs": {"x": {"dtype": "string"}}}, r"hf\.Tokenizer"),
        ({"optimizer": "adamw"}, "did you mean 'AdamW'"),
        ({"optimizer": "LBFGS"}, "closure"),
        ({"optimizer": {"type": "SGD", "args": {"momentun": 1}}}, "did you mean 'momentum'"),
        ({"optimizer": {"type": "Adam", "args": {"lr": -1}}}, "Invalid learning rate"),
    ],
)
def test_faults_outside_the_modules(fields, pattern):
    with pytest.raises(SpecError, match=pattern):
        blueprint([[-1, 4]], linear(4), **fields).check()


@pytest.mark.parametrize("name", ["SGD", "AdamW", "Adagrad", "Adafactor", "SparseAdam", "Muon"])
def test_optimizers_without_a_closure_pass(name):
    checked = blueprint([[-1, 4]], linear(4), optimizer={"type": name, "args": {"lr": 0.1}})
    assert checked.check() is None


def test_a_users_class_is_left_to_its_actor():
    own = [module(f"{CUSTOM}:NeedsValues"), module(f"{CUSTOM}:Raises")]
    checked = blueprint([[-1, 4]], *own, linear(99), module("L1Cost"), outputs=["m2", "m3"])
    checked.check()
    assert list(checked.modules) == ["m1", "m2", "m3"]
    assert checked.outputs() == {"m2": (None, None), "m3": ("float32", ())}
    rows = RowAnalysis(checked.spec, checked.modules, {"x": [1, 4]}, is_training=False)
    assert rows.of(["m2"]) == Finding(is_doubtful=True) and rows.of(["m3"]).mixing


def test_identity_passes_text_on():
    checked = blueprint([None], module("Identity"), inputs={"x": {"dtype": "string"}})
    checked.check()
    assert checked.outputs() == {"m0": ("string", (-1,))}


def test_a_weight_may_be_shared_only_within_a_worker():
    tied = module(f"{CUSTOM}:Tied")
    together = blueprint([[-1, 4]], tied, tied)
    together.check()
    assert together.weight_bytes == 16
    with pytest.raises(SpecError, match=r"'m0\.weight' on worker 'cpu' and 'm1\.weight' on"):
        blueprint([[-1, 4]], tied, tied | {"device": "cuda"}).check()


def test_petabytes_of_weights_are_counted_not_allocated():
    huge = module("Embedding", num_embeddings=10**12, embedding_dim=1000) | {"dtype": "float16"}
    checked = blueprint([(-1, -1)], huge)
    assert checked.weight_bytes == 2 * 10**15
    assert checked.outputs() == {"m0": ("float32", (-1, -1, 1000))}


@pytest.mark.parametrize(
    ("modules", "size"),
    [
        ([linear(4, 100)], 4 * 2 * 100),
        ([linear(5)], 4 * 2 * 4),
        ([module("Repeat", repeats=[10**6, 10**6]), module("L1Cost")], 32 * 10**12),
        ([module("Expand", size=[10**9, 2, 4]), LSTM], 4 * (10**10 + 20)),
        ([module("Repeat", repeats=[10**12, 10**12])], sys.maxsize),
        ([module("Expand", size=[10**6, 2, 4]), module("Split", size=1)], sys.maxsize),
    ],
)
def test_the_largest_value_is_told_before_it_is_made(modules, size):
    assert blueprint([None], *modules).largest_value_bytes({"x": (2, 4)}) == size


def test_rows_are_kept_unless_moved_or_summed_over():
    modules = [
        linear(4),
        module("L1Cost"),
        module("Mul", ["m0", "m1"]),
        module("Permute", "x", dims=[1, 0]),
        module("Permute", dims=[1, 0]),
        module("Concat", ["x", "x"]),
        module("Chunk", "x", chunks=2, dim=1),
    ]
    outputs = [f"m{index}" for index in range(7)]
    checked = blueprint([[-1, 4]], *modules, outputs=["x", *outputs])
    rows = RowAnalysis(checked.spec, checked.modules, {"x": [1, 4]}, is_training=False)
    kept = [name for name in checked.spec.outputs if rows.of([name]) == Finding()]
    assert kept == ["x", "m0", "m4", "m6"]
