"""torch's private names still do what hetero needs, and only compat.py uses them."""

import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch import nn

import hetero
from hetero import compat

PRIVATE_NAME = re.compile(
    r"\b(torch|nn|Tensor)(\.\w+)*\._(?!_|dynamo)|from torch\S* import .*\b_\w"
    r"|(?<!self)\._(cdata|version|schema|ragged_idx|nnz|indices|values|\w+_hooks)\b"
)


def test_no_other_source_file_uses_a_private_name():
    root = Path(hetero.__file__).parent
    users = {path for path in root.rglob("*.py") if PRIVATE_NAME.search(path.read_text())}
    # The compiler's names lie apart, since importing them takes seconds.
    assert users == {root / "compat.py", root / "worker/compiling/compat.py"}


@pytest.mark.parametrize(
    ("base", "member", "outsider"),
    [
        (compat.BatchNormBase, nn.SyncBatchNorm, nn.InstanceNorm1d),
        (compat.NormBase, nn.InstanceNorm1d, nn.LayerNorm),
        (compat.ConvBase, nn.ConvTranspose3d, nn.Linear),
        (compat.DropoutBase, nn.AlphaDropout, nn.Identity),
        (compat.LossBase, nn.CTCLoss, nn.CosineSimilarity),
    ],
)
def test_a_base_class_stands_for_its_family(base, member, outsider):
    assert issubclass(member, base) and not issubclass(outsider, base)


def test_a_forward_pre_hook_is_seen():
    module = nn.ReLU()
    assert not compat.has_forward_pre_hooks(module)
    module.register_forward_pre_hook(lambda *_: None)
    assert compat.has_forward_pre_hooks(module)


def test_views_share_a_storage_id_and_copies_do_not():
    tensor = torch.zeros(4)
    assert compat.storage_id(tensor[2:]) == compat.storage_id(tensor)
    assert compat.storage_id(tensor.clone()) != compat.storage_id(tensor)


def test_a_sparse_tensor_shows_its_repeated_entries():
    sparse = torch.sparse_coo_tensor([[1, 1]], [2.0, 3.0], (4,), check_invariants=True)
    indices, values = compat.sparse_parts(sparse)
    assert (indices.tolist(), values.tolist()) == ([[1, 1]], [2.0, 3.0])


def test_the_ragged_dimension_follows_a_transpose():
    jagged = torch.nested.nested_tensor([torch.ones(2, 3), torch.ones(1, 3)], layout=torch.jagged)
    assert (compat.ragged_dim(jagged), compat.ragged_dim(jagged.transpose(1, 2))) == (1, 2)


def test_trees_of_arguments_are_flattened_and_mapped():
    tree = (1, [2.0], {"key": 3})
    assert compat.tree_leaves(tree) == [1, 2.0, 3]
    assert compat.tree_map_only(int, str, tree) == ("1", [2.0], {"key": "3"})


def test_nothing_is_recorded_below_autograd():
    weight = torch.ones(2, requires_grad=True)
    with compat.below_autograd():
        assert (weight * 2).grad_fn is None


def test_a_schema_tells_what_an_operator_writes():
    schema = compat.schema_of(torch.ops.aten.add_.Tensor)
    assert schema.is_mutable and schema.arguments[0].is_write
    assert not compat.schema_of(torch.ops.aten.add.Tensor).is_mutable


SCRIPT = """
import sys
import torch
from hetero import compat

class Printing(compat.DispatchMode):
    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        print(operator)
        return operator(*args, **kwargs or {})

with Printing():
    torch.ones(1)
print("torch._dynamo" in sys.modules)
compat.silence_jagged_warning()
torch.nested.nested_tensor_from_jagged(torch.ones(3), torch.tensor([0, 1, 3]))
"""


@pytest.mark.slow
def test_a_fresh_process_imports_no_compiler_and_prints_no_warning():
    result = subprocess.run([sys.executable, "-c", SCRIPT], capture_output=True, text=True)
    assert (result.stdout.split(), result.stderr) == (["aten.ones.default", "False"], "")


def test_versions_hooks_and_users_of_a_tensor_are_seen():
    tensor = torch.zeros(2)
    users = compat.count_storage_users(storage := tensor.untyped_storage())
    view = tensor.add_(1)[:1]
    assert (compat.version_of(view), compat.count_storage_users(storage)) == (1, users + 1)
    assert not (compat.hooks_of(tensor.requires_grad_()) or compat.accumulation_hooks_of(tensor))
    tensor.register_hook(print), tensor.register_post_accumulate_grad_hook(print)
    assert len(compat.hooks_of(tensor)) == len(compat.accumulation_hooks_of(tensor)) == 1


def test_a_backward_tells_what_it_is_doing():
    seen, used, unused = [], torch.ones(1, requires_grad=True), torch.ones(1, requires_grad=True)
    first, other = used * 2, unused * 2
    last = first + other

    def note(_):
        seen.extend([compat.will_execute(first.grad_fn), compat.will_execute(other.grad_fn)])
        compat.after_backward(lambda: seen.append("end"))
        seen.append(compat.backward_keeps_graph())

    last.register_hook(note)
    last.backward(inputs=[used], retain_graph=True)
    assert seen == [True, False, True, "end"]
    assert compat.age_rank(first.grad_fn) < compat.age_rank(last.grad_fn)


def test_the_modes_around_a_call_are_seen():
    found = []
    torch.vmap(lambda row: found.append(compat.transform_of(row)) or row)(torch.ones(2))
    assert (found, compat.transform_of(torch.ones(1))) == (["a torch.func transform"], None)
    assert not (compat.saved_tensor_hooks() or compat.caches_parametrizations())
    with torch.autograd.graph.saved_tensors_hooks(abs, print), nn.utils.parametrize.cached():
        assert compat.saved_tensor_hooks() == (abs, print) and compat.caches_parametrizations()
    with nn.modules.module.register_module_forward_hook(print):
        assert compat.has_global_hooks()
