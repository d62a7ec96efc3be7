"""What a spec says of its rows, against what plain PyTorch does with them."""

import itertools
import random
import warnings

import pytest
import torch
from torch import nn

import hetero
from hetero.adapters import tensors_in
from hetero.modules import Blueprint, build, resolve
from hetero.modules.rows.independence import Finding, RowAnalysis
from hetero.spec import load_spec
from tests.pipeline.row_graphs import random_chain

POOL, PAD = {"kernel_size": 2}, {"padding": 1}
CONV = {"in_channels": 4, "out_channels": 4, "kernel_size": 3, "padding": 1}
RECURRENT = {"input_size": 4, "hidden_size": 4}
LAYER = {"d_model": 4, "nhead": 2, "dim_feedforward": 4}
TRANSFORMER = LAYER | {"num_encoder_layers": 1, "num_decoder_layers": 1}
FIRST = {"batch_first": True}

# Each is given float tensors of one shape, unless its kinds of inputs are listed.
TYPES = {
    **{
        name: [{}]
        for name in [
            "ReLU",
            "ReLU6",
            "LeakyReLU",
            "ELU",
            "SELU",
            "CELU",
            "GELU",
            "SiLU",
            "Mish",
            "Tanh",
            "Sigmoid",
            "LogSigmoid",
            "Softplus",
            "Softsign",
            "Hardtanh",
            "Hardswish",
            "Hardshrink",
            "Hardsigmoid",
            "Softshrink",
            "Tanhshrink",
            "PReLU",
            "RReLU",
            "Dropout",
            "Dropout1d",
            "Dropout2d",
            "Dropout3d",
            "AlphaDropout",
            "FeatureAlphaDropout",
            "Identity",
            "Softmax2d",
        ]
    },
    **{
        name: [{}, {"dim": 0}, {"dim": 1}, {"dim": -1}]
        for name in ("Softmax", "Softmin", "LogSoftmax")
    },
    "Threshold": [{"threshold": 0.1, "value": 2.0}],
    "GLU": [{}, {"dim": 0}],
    "Linear": [{"in_features": 4, "out_features": 4}],
    "Bilinear": [{"in1_features": 4, "in2_features": 4, "out_features": 4}],
    "Flatten": [{}, {"start_dim": 0}, {"start_dim": 0, "end_dim": 1}],
    "Unflatten": [
        {"dim": 0, "unflattened_size": [2, -1]},
        {"dim": -1, "unflattened_size": [-1, 2]},
    ],
    **{
        name: [{"normalized_shape": [4]}, {"normalized_shape": [4, 4]}]
        for name in ("LayerNorm", "RMSNorm")
    },
    "GroupNorm": [{"num_groups": 2, "num_channels": 4}],
    "LocalResponseNorm": [{"size": 3, "alpha": 1.0}],
    "CrossMapLRN2d": [{"size": 3, "alpha": 1.0}],
    "ChannelShuffle": [{"groups": 2}],
    "PixelShuffle": [{"upscale_factor": 2}],
    "PixelUnshuffle": [{"downscale_factor": 2}],
    "Unfold": [POOL],
    "Fold": [POOL | {"output_size": 3}],
    **{
        name: [{"scale_factor": 2}]
        for name in ("Upsample", "UpsamplingNearest2d", "UpsamplingBilinear2d")
    },
    "SyncBatchNorm": [{"num_features": 4}],
    **{name: [RECURRENT, RECURRENT | FIRST] for name in ("RNN", "GRU", "LSTM")},
    **{name: [RECURRENT] for name in ("RNNCell", "GRUCell", "LSTMCell")},
    "MultiheadAttention": [{"embed_dim": 4, "num_heads": 2} | each for each in ({}, FIRST)],
    **{f"Transformer{half}Layer": [LAYER, LAYER | FIRST] for half in ("Encoder", "Decoder")},
    "Transformer": [TRANSFORMER, TRANSFORMER | FIRST],
    "Embedding": [{"num_embeddings": 4, "embedding_dim": 4}],
    "EmbeddingBag": [{"num_embeddings": 4, "embedding_dim": 4}],
    "CosineSimilarity": [{}, {"dim": 0}],
    "PairwiseDistance": [{}],
    **{
        name: [{"reduction": "none"}]
        for name in [
            "L1Loss",
            "MSELoss",
            "SmoothL1Loss",
            "HuberLoss",
            "BCELoss",
            "BCEWithLogitsLoss",
            "KLDivLoss",
            "PoissonNLLLoss",
            "GaussianNLLLoss",
            "SoftMarginLoss",
            "HingeEmbeddingLoss",
            "MarginRankingLoss",
            "MultiLabelSoftMarginLoss",
            "TripletMarginLoss",
            "TripletMarginWithDistanceLoss",
            "CrossEntropyLoss",
            "NLLLoss",
            "NLLLoss2d",
            "MultiMarginLoss",
            "MultiLabelMarginLoss",
            "CosineEmbeddingLoss",
        ]
    },
    **{
        f"{family}{rank}d": each
        for rank in (1, 2, 3)
        for family, each in {
            **dict.fromkeys(["AvgPool", "MaxPool"], [POOL]),  # noqa: RUF024
            **dict.fromkeys(["AdaptiveAvgPool", "AdaptiveMaxPool"], [{"output_size": 2}]),  # noqa: RUF024
            **dict.fromkeys(["Conv", "ConvTranspose"], [CONV]),  # noqa: RUF024
            **{f"{kind}Pad": [PAD] for kind in ("Zero", "Circular", "Reflection", "Replication")},
            "ConstantPad": [PAD | {"value": 1.0}],
            "LPPool": [POOL | {"norm_type": 2}],
            "MaxUnpool": [POOL],
            "InstanceNorm": [{"num_features": 4}],
            "BatchNorm": [{"num_features": 4}, {"num_features": 4, "track_running_stats": False}],
        }.items()
    },
    **{f"FractionalMaxPool{rank}d": [POOL | {"output_size": 2}] for rank in (2, 3)},
    "Scale": [{"factor": 2}],
    "Cast": [{"dtype": "float32"}],
    "L1Penalty": [{"weight": 1}],
    "Add": [{}],
    "Mul": [{}],
    "ExpandAs": [{}],
    "ViewAs": [{}],
    "Concat": [{}, {"dim": -1}],
    "Chunk": [{"chunks": 2}, {"chunks": 2, "dim": -1}],
    "Split": [{"split_size": 2}, {"split_size": 2, "dim": -1}],
    "View": [{"size": [-1, 4]}, {"size": [4, -1]}, {"size": [-1, 2, 2]}],
    "Expand": [{"size": [-1, -1]}, {"size": [2, -1, -1]}],
    "Repeat": [{"repeats": [2, 1]}, {"repeats": [1, 2]}, {"repeats": [1, 2, 1]}],
    "Permute": [{"dims": [1, 0]}, {"dims": [0, 2, 1]}],
}
# "f" is a float tensor, "i" one of ids, and "c" ids that lack the last axis.
INPUTS = {
    **dict.fromkeys(["Embedding", "EmbeddingBag"], "i"),
    **dict.fromkeys(["NLLLoss", "NLLLoss2d", "MultiMarginLoss"], "fc"),
    **dict.fromkeys(["MaxUnpool1d", "MaxUnpool2d", "MaxUnpool3d", "MultiLabelMarginLoss"], "fi"),
    **dict.fromkeys(["MultiheadAttention", "GaussianNLLLoss", "MarginRankingLoss"], "fff"),
    **dict.fromkeys(["TripletMarginLoss", "TripletMarginWithDistanceLoss"], "fff"),
    **dict.fromkeys(["Bilinear", "Transformer", "TransformerDecoderLayer", "Concat"], "ff"),
    **dict.fromkeys(["CosineSimilarity", "PairwiseDistance", "Add", "Mul"], "ff"),
    **dict.fromkeys(["ExpandAs", "ViewAs"], "ff"),
    "CosineEmbeddingLoss": "ffc",
}
LEFT_TO_TRIALS = {
    *("TransformerEncoder", "TransformerDecoder"),  # their layers are code
    *("AdaptiveLogSoftmaxWithLoss", "LinearCrossEntropyLoss", "CTCLoss"),
}


def test_every_layer_of_torch_is_listed():
    layers = {
        name
        for name, each in vars(nn).items()
        if isinstance(each, type) and issubclass(each, nn.Module) and not name.startswith("Lazy")
    }
    containers = {name for name in layers if name.startswith(("Module", "Parameter"))}
    containers |= {"Container", "Sequential", "DataParallel", "RNNBase", "RNNCellBase"}
    assert layers - containers - LEFT_TO_TRIALS <= TYPES.keys()


def in_plain_torch(spec):
    modules = {m.name: build(m, resolve(m), seed=0, dtype=spec.dtype) for m in spec.modules}

    def run(inputs):
        values = dict(inputs)
        for module in spec.modules:
            torch.manual_seed(0)
            given = [hetero.modules.pick(values[r.partition(".")[0]], r) for r in module.references]
            values[module.name] = modules[module.name](*given)
        return tensors_in(values[spec.outputs[0].partition(".")[0]])[0]

    return run


def keeps_rows_apart(run, inputs, rows):
    """None if it takes no such inputs. Else whether each pair of rows is what it is alone."""
    try:
        whole = run(inputs)
    except Exception:
        return None
    try:
        parts = [run({k: v[at : at + 2] for k, v in inputs.items()}) for at in range(0, rows, 2)]
        return torch.allclose(whole, torch.cat(parts)) and len(whole) == rows
    except Exception:
        return False


def finding_for(spec, inputs):
    shapes = {name: value.shape for name, value in inputs.items()}
    rows = RowAnalysis(spec, Blueprint(spec).modules, shapes, is_training=False)
    return rows.of(spec.outputs)


def layouts(name):
    """Ranks, and the axis that the rows are moved to on their way into the layer."""
    for rank in range(1, 6):
        yield rank, 0
        if rank in (2, 3) and "c" not in INPUTS.get(name, ""):
            yield rank, 1


@pytest.mark.parametrize("name", TYPES)
@pytest.mark.filterwarnings("ignore")
def test_a_layer_is_said_to_keep_rows_apart_only_where_it_does(name):
    generator, sure = torch.Generator().manual_seed(0), 0
    kinds = INPUTS.get(name, "ff" if "Loss" in name else "f")
    for args, (rank, axis) in itertools.product(TYPES[name], layouts(name)):
        inputs = {
            f"x{number}": torch.rand([4] * rank, generator=generator).double()
            if kind == "f"
            else torch.randint(2, [4] * (rank - (kind == "c") or 1), generator=generator)
            for number, kind in enumerate(kinds)
        }
        swap = {"type": "Permute", "args": {"dims": [1, 0, *range(2, rank)]}}
        modules = [
            {"name": f"{each}_in", "inputs": each} | (swap if axis else {"type": "Identity"})
            for each in inputs
        ]
        modules.append(
            {"name": "y", "type": name, "args": args, "inputs": [f"{e}_in" for e in inputs]}
        )
        result = "y.0" if name in ("RNN", "GRU", "LSTM", "MultiheadAttention") else "y"
        modules.append({"name": "out", "inputs": result} | (swap if axis else {"type": "Identity"}))
        declared = {k: {"dtype": str(v.dtype)} for k, v in inputs.items()}
        spec = load_spec({"dtype": "float64", "inputs": declared, "modules": modules})
        is_apart = keeps_rows_apart(in_plain_torch(spec), inputs, 4)
        if is_apart is not None:
            finding = finding_for(spec, inputs)
            is_random = name.startswith("Fractional")
            assert is_apart or is_random or finding != Finding(), (args, rank, axis)
            assert not (is_apart and finding.mixing and axis == 0 and rank > 1) or is_coarse(
                name
            ), (args, rank, finding)
            sure += finding == Finding()
    assert sure or name in NEED_VALUES


# Meta tensors cannot tell their shapes, so they get a trial.
NEED_VALUES = {"GaussianNLLLoss"}


def is_coarse(name):
    """With no batch axis these keep channels apart, but rows in their place are not merged."""
    return name.startswith(("InstanceNorm", "Unfold", "Pixel"))


def test_random_chains_are_said_to_keep_rows_apart_only_where_they_do():
    told = {True: 0, False: 0}
    for seed in range(250):
        rng = random.Random(seed)
        shape, modules = random_chain(rng, "c", "x", with_own_modules=False)
        spec = load_spec({"dtype": "float64", "inputs": {"x": {}}, "modules": modules})
        inputs = {"x": torch.randn(4, *shape, generator=torch.manual_seed(seed)).double()}
        with warnings.catch_warnings(action="ignore"):
            is_apart = keeps_rows_apart(in_plain_torch(spec), inputs, 4)
        finding = finding_for(spec, inputs)
        assert is_apart or finding != Finding(), seed
        told[is_apart] += not finding.is_doubtful
    assert min(told.values()) > 60


def notes(*modules, shape=(-1, 2, 4), **fields):
    named = [{"name": f"m{number}"} | each for number, each in enumerate(modules)]
    named[0].setdefault("inputs", ["x"])
    inputs = {"x": {"shape": shape}, "ids": {"dtype": "int64", "shape": [-1]}}
    return hetero.plan({"inputs": inputs, "modules": named} | fields).notes


def layer(type, *inputs, **args):
    return {"type": type, "args": args} | ({"inputs": list(inputs)} if inputs else {})


@pytest.mark.parametrize("shape", [None, (-1, 2, 4), (-1, -1, 4)])
@pytest.mark.parametrize(
    ("module", "cause"),
    [
        (layer("LSTM", **RECURRENT), "works along axis 0 of its input, which holds the rows (see"),
        (layer("TransformerEncoderLayer", **LAYER), "works along axis 0"),
        (layer("Softmax", dim=0), "works along axis 0"),
        (layer("L1Cost"), "reduces over rows"),
    ],
)
def test_the_plan_says_why_requests_run_alone(module, cause, shape):
    (note,) = notes(layer("Tanh"), module, shape=shape, batching={})
    assert note.startswith(f"requests for 'm1' run alone, since module 'm1' ({module['type']}) ")
    assert cause in note
    assert notes(layer("Tanh"), module, shape=shape) == ()


def test_rows_are_followed_through_a_permute():
    swap = layer("Permute", dims=[1, 0, 2])
    lstm = layer("LSTM", **RECURRENT)
    assert notes(swap, lstm, swap | {"inputs": "m1.0"}, batching={}) == ()
    assert "axis 1" in notes(swap, layer("Softmax", dim=1), swap, batching={})[0]


def test_a_column_against_a_row_is_seen_to_broadcast():
    (note,) = notes(layer("Mul", "x", "ids"), shape=[-1, 1], batching={})
    assert "broadcasts each row against every other" in note


TABLE = {"num_embeddings": 9, "embedding_dim": 4}
TO_CLASSES = layer("Linear", "x", in_features=4, out_features=3)


@pytest.mark.parametrize(
    ("modules", "cause"),
    [
        ([layer("BatchNorm1d", num_features=4)], "statistics of the whole batch"),
        ([layer("Embedding", "ids", scale_grad_by_freq=True, **TABLE)], "how often an id"),
        ([layer("EmbeddingBag", "ids", "ids", **TABLE)], "axis 0"),
        ([layer("Flatten", start_dim=0), layer("Softmax", dim=-1)], "axis 0"),
        ([layer("Scale", "ids", factor=1), TO_CLASSES, layer("NLLLoss", "m1", "m0")], "targets"),
        ([layer("Identity", "ids"), TO_CLASSES, layer("NLLLoss", "m1", "m0")], None),
        ([layer("Tanh"), TO_CLASSES, layer("CrossEntropyLoss", "m1", "m1")], None),
        ([layer("Dropout"), layer("LayerNorm", normalized_shape=[4])], None),
    ],
)
def test_the_plan_says_why_a_batch_is_not_cut(modules, cause):
    if "Loss" not in modules[-1]["type"]:
        modules = [*modules, layer("L1Cost")]
    fields = {"shape": [-1, 4], "loss": f"m{len(modules) - 1}"}
    found = notes(*modules, optimizer="SGD", **fields)
    assert [cause in note for note in found] == ([True] if cause else [])
    inexact = {"type": "SGD", "allow_inexact_micro_batches": True}
    assert notes(*modules, optimizer=inexact, **fields) == ()
