"""Replicas against one plain model. In this process they use the same groups as actors do."""

import threading

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import hetero
from hetero.errors import ClusterError, ModuleError
from hetero.worker.replicas import gradient_sum
from hetero.worker.replicas.group import Group
from hetero.worker.replicas.member import Member
from hetero.worker.state.weights import Weights
from tests.replicas.support import (
    RAISES,
    assert_identical,
    assert_same_bits,
    batch,
    before_next_sum,
    listening,
    motley_spec,
    plain_motley,
)


@pytest.fixture
def pipeline(monkeypatch):
    monkeypatch.setattr(gradient_sum, "BUCKET_BYTES", 200)
    with hetero.Pipeline(motley_spec(3), in_process=True) as pipeline:
        yield pipeline


def loss_of(model, rows):
    return nn.functional.mse_loss(model(rows["ids"]), rows["y"])


def test_steps_equal_plain_torch_for_any_number_of_micro_batches(pipeline):
    plain = plain_motley(pipeline)
    optimizer = torch.optim.Adagrad(plain.parameters(), lr=0.1, lr_decay=0.5)
    for step, micro_batches in enumerate([3, 3, 2, 1, 6, 4, 3, 5]):
        optimizer.zero_grad()
        loss = loss_of(plain["model"], batch(step))
        loss.backward()
        result = pipeline.train_step(batch(step), micro_batches)
        gradients = [w.grad.to_dense() for w in plain.parameters() if w.grad is not None]
        assert result["grad_norm"] == pytest.approx(nn.utils.get_total_norm(gradients).item())
        optimizer.step()
        assert result["loss"] == pytest.approx(loss.item()) and "note" not in result
        assert_close(pipeline.state_dict(), plain.state_dict())
    assert_identical(pipeline)


def test_an_own_loop_equals_plain_torch(pipeline):
    plain = plain_motley(pipeline)
    ours = hetero.Optimizer(pipeline, torch.optim.SGD, lr=0.1)
    theirs = torch.optim.SGD(plain.parameters(), lr=0.1)
    for step in range(3):
        for seed in range(step, 2 * step + 1):  # they go to the replicas in turn
            loss_of(lambda ids: pipeline(ids=ids)["model"], batch(seed)).backward()
            loss_of(plain["model"], batch(seed)).backward()
            for name, gradient in pipeline.gradients().items():  # looking changes nothing
                expected = plain.get_parameter(name).grad
                if expected is None:
                    assert gradient is None
                else:
                    assert gradient.layout == expected.layout
                    assert_close(gradient.to_dense(), expected.to_dense())
        ours.clip_grad_norm_(1e9)
        for optimizer in (ours, theirs):
            optimizer.step()
            optimizer.zero_grad()
    assert_close(pipeline.state_dict(), plain.state_dict())
    assert_identical(pipeline)


def test_buckets_go_while_the_last_backward_runs(pipeline, monkeypatch):
    sizes, all_reduce, early = [], Group.all_reduce, []
    pipeline.train_step(batch(0), 3)
    monkeypatch.setattr(
        Group, "all_reduce", lambda *args: sizes.append(args[1].numel()) or all_reduce(*args)
    )
    before_next_sum(pipeline, lambda: early.extend(sizes))
    pipeline.train_step(batch(2), 6)
    assert early.count(5 + 20) == 3  # the head, with a layer that has never had a gradient


def test_neither_a_failed_step_nor_a_new_group_changes_a_bit(pipeline, tmp_path):
    pipeline.save_checkpoint(tmp_path)
    expected = [pipeline.train_step(batch(step), 3) for step in range(6)], pipeline.state_dict()
    pipeline.load_checkpoint(tmp_path)
    results = []
    for step in range(6):
        if step == 2:
            with pytest.raises(ModuleError, match="ZeroDivisionError"):
                pipeline.train_step(batch(step, last=RAISES), 3)
        if step == 4:
            before_next_sum(pipeline, lambda: pipeline.driver.call("cpu#1", Member.leave).wait())
        results.append(pipeline.train_step(batch(step), 3))
    assert_same_bits((results, pipeline.state_dict()), expected)
    assert_identical(pipeline)


def test_a_stuck_group_is_formed_again_and_one_that_stays_so_is_named(pipeline, monkeypatch):
    pipeline.train_step(batch(0), 3)
    monkeypatch.setattr(pipeline.state_manager.workers.replicas, "_seconds", 2.0)
    before, groups, all_reduce = pipeline.state_dict(), set(), Group.all_reduce

    def never_ending(group, *args):
        groups.add(group)
        if group.rank:
            return all_reduce(group, *args)
        return type("Work", (), {"is_completed": lambda _: False})()

    with monkeypatch.context() as patch:
        patch.setattr(Group, "all_reduce", never_ending)
        with pytest.raises(ClusterError, match=r"replicas of worker 'cpu' .* waited 2 s"):
            pipeline.train_step(batch(1), 3)
    assert len(groups) == 2 * 3
    assert_same_bits(pipeline.state_dict(), before)
    assert pipeline.train_step(batch(1), 3)["step"] == 2


def test_only_training_opens_a_port_and_closing_leaves_none():
    before = listening(None)
    with hetero.Pipeline(motley_spec(2), in_process=True) as pipeline:
        pipeline.submit(batch(0)).result()
        assert listening(None) <= before
        pipeline.train_step(batch(0), 2)
        assert [host for host, _ in listening(None) - before] == ["127.0.0.1"] * 2
        with pytest.raises(ModuleError):  # which leaves a collective waiting
            pipeline.train_step(batch(1, last=RAISES), 2)
    for thread in threading.enumerate():
        if thread.name == "hetero-old-group":
            thread.join()
    assert listening(None) <= before


class Mixed(nn.Module):
    """Weights of four types, and buffers that a forward replaces."""

    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(8, 2, sparse=True, dtype=torch.bfloat16)
        self.low = nn.Parameter(torch.ones(2, dtype=torch.bfloat16))
        self.half_ = nn.Parameter(torch.ones(2, dtype=torch.float16))
        self.turn = nn.Parameter(torch.ones(2, dtype=torch.complex64))
        self.wide = nn.Parameter(torch.ones(2))
        self.register_buffer("seen", torch.zeros(0))
        self.register_buffer("links", torch.eye(2).to_sparse(), persistent=False)

    def forward(self, ids):
        self.seen = ids.float()
        self.links = self.links * ids.sum()
        rows = (self.table(ids) * self.low).float()
        return (rows * self.half_ * self.turn.real * self.wide).sum()


def _make_mixed(worker):
    worker.context.weights.replace({"model": Mixed()})
    model = worker.context.weights.modules["model"]
    nn.init.ones_(model.table.weight)
    model.wide.requires_grad_(worker.context.replica == 1)
    with torch.enable_grad():
        model(torch.tensor([1, 2] if worker.context.replica else [2, 3, 4])).backward()


def test_weights_of_several_types_and_buffers_of_any_layout():
    with hetero.Pipeline(motley_spec(2), in_process=True) as pipeline:
        driver, group = pipeline.driver, ["cpu", "cpu#1"]
        driver.call_each(group, _make_mixed)
        first, second = driver.call_each(group, Weights.gradients)
        first["model.wide"] = torch.zeros(2)
        expected = {name: first[name].to_dense() + second[name].to_dense() for name in first}
        together = pipeline.state_manager.workers.replicas
        together.sum_gradients()
        for gradients in driver.call_each(group, Weights.gradients):
            assert gradients["model.table.weight"].is_sparse
            assert_same_bits({name: v.to_dense() for name, v in gradients.items()}, expected)
        together.share_buffers()
        buffers = driver.call("cpu#1", Weights.buffers).wait()
        assert buffers["model.seen"].tolist() == [2, 3, 4]
        assert buffers["model.links"].to_dense().tolist() == [[9, 0], [0, 9]]


def test_inference_in_an_own_loop_sees_what_its_forwards_have_changed():
    norm = {"name": "norm", "type": "BatchNorm1d", "args": {"num_features": 2}}
    spec = {"inputs": {"x": {}}, "modules": [norm], "workers": {"cpu": {"replicas": 2}}}
    plain, x = nn.BatchNorm1d(2), torch.randn(8, 2) + 5
    with hetero.Pipeline(spec, in_process=True) as pipeline:
        for _ in range(2):
            pipeline.train()(x=x)
            plain.train()(x)
            for _ in range(2):  # in train mode, and then on both replicas
                for result in pipeline.map([{"x": x}] * 5):
                    assert_close(result["norm"], plain.eval()(x))
                pipeline.eval()
            assert not pipeline.driver.dispatcher.are_firsts_ahead
            assert_identical(pipeline)
