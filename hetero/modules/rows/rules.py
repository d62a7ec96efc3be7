"""For each of torch's layers and the built-ins: the axes along which it combines elements.

A module keeps rows apart exactly if the axis that holds them is none of those.
"""

import re
from collections.abc import Iterable

from torch import nn

from hetero.compat import BatchNormBase, DropoutBase
from hetero.kernels import L1Cost
from hetero.modules.analysis.families import BROADCASTING_LOSSES, ELEMENTWISE
from hetero.modules.builtin import operations as builtin
from hetero.modules.builtin.hashing import Hash

BROADCASTING = (
    *(builtin.Add, builtin.Mul, builtin.ExpandAs, nn.PairwiseDistance, nn.CosineSimilarity),
    *(*BROADCASTING_LOSSES, nn.BCELoss, nn.BCEWithLogitsLoss, nn.KLDivLoss, nn.SoftMarginLoss),
    *(nn.PoissonNLLLoss, nn.HingeEmbeddingLoss, nn.MarginRankingLoss),
    *(nn.TripletMarginLoss, nn.TripletMarginWithDistanceLoss),
)
"""They line their inputs up by the last axis."""
RESHAPING = (builtin.View, builtin.ViewAs, nn.Flatten, nn.Unflatten)
ATTENTION = (
    *(nn.MultiheadAttention, nn.Transformer),
    *(nn.TransformerEncoderLayer, nn.TransformerDecoderLayer),
)

_ALONG_NO_AXIS = (
    *ELEMENTWISE,
    *(nn.CELU, nn.Hardshrink, nn.Hardsigmoid, nn.PReLU, nn.RReLU, nn.Softshrink, nn.Tanhshrink),
    *(nn.Threshold, DropoutBase, nn.Identity, nn.Embedding, Hash),
    *(builtin.Cast, builtin.Permute, builtin.Expand, L1Cost, nn.GaussianNLLLoss),
    *RESHAPING,
    *BROADCASTING,
)
_ALONG_THE_LAST_AXIS = (
    *(nn.Linear, nn.Bilinear, nn.RNNCellBase, nn.EmbeddingBag, nn.PairwiseDistance),
    *(nn.MultiMarginLoss, nn.MultiLabelMarginLoss, nn.MultiLabelSoftMarginLoss),
    *(nn.CosineEmbeddingLoss, nn.TripletMarginLoss, nn.TripletMarginWithDistanceLoss),
)
_ALONG_THEIR_DIM = (nn.GLU, nn.CosineSimilarity, builtin.Concat, builtin.Split, builtin.Chunk)
_ALONG_CHANNELS = (
    *(nn.ChannelShuffle, nn.LocalResponseNorm, nn.CrossMapLRN2d),
    *(BatchNormBase, nn.CrossEntropyLoss, nn.NLLLoss),
)


def use_of_whole_batch(module: nn.Module, is_training: bool) -> str | None:
    """The end of a sentence, for a module that combines rows whichever axis holds them."""
    if isinstance(module, BatchNormBase) and (is_training or not module.track_running_stats):
        return "normalizes by the statistics of the whole batch"
    if is_training and getattr(module, "track_running_stats", False):
        return "moves its running statistics once for each batch"
    if is_training and getattr(module, "scale_grad_by_freq", False):
        return "scales gradients by how often an id occurs in the whole batch"
    return None


def axes_combined(module: nn.Module, rank: int) -> set[int] | None:
    """Of its first input, which has this many. None if the type does not tell."""
    axes = _axes(module, rank)
    return None if axes is None else {axis % rank for axis in axes}


def _axes(module: nn.Module, rank: int) -> Iterable[int] | None:
    match module:
        case nn.Softmax() | nn.Softmin() | nn.LogSoftmax():
            return [int(rank not in (1, 3)) if module.dim is None else module.dim]
        case nn.Softmax2d():
            return [-3]
        case nn.LayerNorm() | nn.RMSNorm():
            return _last(len(module.normalized_shape))
        case nn.GroupNorm():
            return range(1, rank)
        case nn.KLDivLoss() if module.reduction == "batchmean":
            return range(1, rank)  # it divides by the size of axis 0 alone
        case nn.Upsample():
            return range(2, rank)
        case nn.PixelShuffle() | nn.PixelUnshuffle() | nn.Unfold():
            return _last(3)
        case nn.Fold():
            return _last(2)
        case nn.CTCLoss():
            return [0, -1]
        case builtin.Repeat():
            return [axis for axis in _last(rank) if module.repeats[axis:][:1] != (1,)]
    if isinstance(module, (nn.RNNBase, *ATTENTION)):
        is_batch_first = getattr(module, "self_attn", module).batch_first
        return {*range(rank)} - ({0 if is_batch_first else 1} if rank >= 3 else set())
    if isinstance(module, _ALONG_THEIR_DIM):
        return [module.dim]
    if isinstance(module, _ALONG_THE_LAST_AXIS):
        return [-1]
    if isinstance(module, _ALONG_CHANNELS):
        return [1]  # which is axis 0 of an input that has only one
    if isinstance(module, _ALONG_NO_AXIS):
        return []
    return _axes_by_name(module)


def _axes_by_name(module: nn.Module) -> Iterable[int] | None:
    """The families that come in one, two and three dimensions."""
    family = re.fullmatch(r"(\w+)(\d)d", type(module).__name__)
    if family is None:
        return None
    if family[1].endswith("Pad"):  # it pads as many axes as it is given pairs
        return _last(len(module.padding) // 2)  # type: ignore[arg-type]
    if family[1].lower().endswith("pool"):
        return _last(int(family[2]))
    return _last(int(family[2]) + 1) if family[1].startswith(("Conv", "InstanceNorm")) else None


def _last(count: int) -> range:
    return range(-count, 0)
