"""What a caller may do with a pipeline, and the inputs that break other tools."""

import gc
import queue
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import hetero
from hetero.errors import DeadlineError, InputError, ModuleError, TooLargeError
from hetero.runtime import dispatcher
from hetero.transport.transport import CALLER_ADDRESS
from hetero.worker.worker import Worker
from tests.pipeline.modules import Moody, Pair, Summary, own
from tests.pipeline.oracle import Oracle

LINEAR = {"in_features": 4, "out_features": 4}
CHAIN = [
    {"name": "a", "type": "Linear", "args": LINEAR, "inputs": ["x"], "device": "cpu"},
    {"name": "b", "type": own("Moody"), "inputs": ["a"], "device": "cuda"},
    {"name": "c", "type": "Linear", "args": LINEAR, "inputs": ["b"], "device": "cpu"},
]


def on_gpu(name, kind, *inputs, **fields):
    return {"name": name, "type": kind, "inputs": list(inputs), "device": "cuda"} | fields


OTHERS = [
    {"name": "near", "type": "Identity", "inputs": ["any"], "device": "cpu"},
    on_gpu("far", "Identity", "near"),
    on_gpu("brain", "Identity", "bf16", cast_in=False),
    on_gpu("relu", "ReLU", "near", args={"inplace": True}),
    on_gpu("doubled", own("DoubleInPlace"), "near"),
    on_gpu("row", "Embedding", "ids", dtype="float16")
    | {"args": {"num_embeddings": 3000, "embedding_dim": 2}},
    on_gpu("first", own("First"), "x", "any"),
    on_gpu("sparse", own("Sparsify"), "any"),
    on_gpu("csr", own("Sparsify"), "any", args={"compressed": True}),
    on_gpu("l1", "L1Cost", "any", dtype="float16"),
    on_gpu("moody", own("Moody"), "near"),
    {"name": "back", "type": "Identity", "inputs": ["moody"], "device": "cpu"},
    on_gpu("summary", own("Summarize"), "any", dtype="float64"),
    on_gpu("facts", own("Facts"), "any"),
    {"name": "cpu_facts", "type": own("Facts"), "inputs": ["any"], "device": "cpu"},
    on_gpu("vast", "Expand", "any", args={"size": [10**6, 10**6]}),
]
SPEC = {
    "name": "calls",
    "fallback": "cpu",
    "inputs": {
        "x": {"dtype": "float32", "shape": [-1, 4]},
        "any": {"dtype": "float32"},
        "bf16": {"dtype": "bfloat16"},
        "ids": {"dtype": "int64"},
    },
    "modules": CHAIN + OTHERS,
    "outputs": ["c", "x", *(module["name"] for module in OTHERS)],
}


@pytest.fixture(scope="module")
def pipeline(ray_cluster):
    with hetero.Pipeline(SPEC, max_result_bytes=1 << 30) as pipeline:
        yield pipeline


@pytest.fixture
def oracle(pipeline):
    pipeline.zero_grad()
    weights = {k: v for k, v in pipeline.state_dict().items() if k != "row.weight"}
    return Oracle({"modules": CHAIN, "outputs": ["c"]}, weights)


def one(pipeline, output, **inputs):
    return pipeline.compute(inputs, [output])[output]


def runs_held(pipeline):
    gc.collect()
    one(pipeline, "far", any=torch.zeros(1))
    driver = pipeline.driver
    for _ in range(100):
        if not (held := sum(driver.call_each(driver.workers.handles, Worker.count_runs))):
            break
        time.sleep(0.05)
    return held


@pytest.mark.parametrize(
    "tensor",
    [torch.tensor(2.5), torch.empty(0, 4), torch.randn(300, 700).T, torch.randn(3, 1).expand(3, 5)],
    ids=["0-d", "empty", "transposed", "expanded"],
)
def test_a_tensor_crosses_unchanged(pipeline, tensor):
    assert_close(one(pipeline, "far", any=tensor), tensor, rtol=0, atol=0)


def test_bfloat16_keeps_its_bits(pipeline):
    bits = torch.arange(-(2**15), 2**15).to(torch.int16)
    assert torch.equal(
        one(pipeline, "brain", bf16=bits.view(torch.bfloat16)).view(torch.int16), bits
    )


def test_a_view_moves_without_its_storage(pipeline):
    def sent():
        return pipeline.statistics().links[CALLER_ADDRESS, "cpu"].bytes

    before = sent()
    one(pipeline, "far", any=torch.zeros(4096, 4096)[:1])
    assert 16 << 10 <= sent() - before < 17 << 10


@pytest.mark.parametrize("size", [8, 1 << 19])
def test_working_in_place_harms_no_other_consumer(pipeline, size):
    data = torch.randn(size)
    x = data.clone().requires_grad_()
    out = pipeline.compute({"any": x}, ["relu", "doubled", "far", "moody"])
    assert_close(out, {"relu": data.relu(), "doubled": data * 2, "far": data, "moody": data})
    sum(out.values()).sum().backward()
    assert_close((x, x.grad), (data, (data > 0) + 4.0))


def test_a_module_alone_in_its_stage_may_work_in_place(pipeline):
    x = torch.ones(1 << 19, requires_grad=True)
    one(pipeline, "doubled", any=x).sum().backward()
    assert_close((x, x.grad), (torch.ones_like(x), torch.full_like(x, 2)))


def test_an_id_is_not_cast_to_half(pipeline):
    table = pipeline.state_dict()["row.weight"]
    assert torch.equal(one(pipeline, "row", ids=torch.tensor([2049]))[0], table[2049].float())


def test_an_ignored_input_has_no_gradient(pipeline):
    x, ignored = torch.ones(1, 4, requires_grad=True), torch.ones(2, requires_grad=True)
    one(pipeline, "first", x=x, any=ignored).sum().backward()
    assert ignored.grad is None
    assert_close(x.grad, torch.full((1, 4), 3.0))


def test_plain_data_still_reaches_every_weight(pipeline, oracle):
    x = torch.randn(5, 4)
    for _ in range(2):  # and gradients accumulate
        one(pipeline, "c", x=x).square().sum().backward()
        oracle({"x": x})["c"].square().sum().backward()
    expected = {name: each.grad for name, each in oracle.named_parameters()}
    assert_close(pipeline.gradients(), expected | {"row.weight": None})


def test_sparse_tensors_cross_or_are_refused_by_module(pipeline):
    dense = torch.eye(3)
    assert_close(one(pipeline, "sparse", any=dense).to_dense(), dense)
    with pytest.raises(ModuleError, match=r"'csr'.*sparse COO"):
        one(pipeline, "csr", any=dense)


def test_a_sum_of_halves_does_not_overflow(pipeline):
    assert one(pipeline, "l1", any=torch.full((20_000,), 4.0)).item() == 80_000


def test_nested_results_keep_their_classes_and_gradients(pipeline):
    x = torch.ones(2, requires_grad=True)
    summary = one(pipeline, "summary", any=x)
    assert (type(summary), type(summary.pair), summary.note) == (Summary, Pair, "as is")
    assert summary.pair.high.dtype == torch.float32
    summary.pair.high.sum().backward()
    assert_close(x.grad, torch.full((2,), 2.0))


def test_a_gradient_has_the_type_of_its_input(pipeline):
    x = torch.ones(2, 4, dtype=torch.float64, requires_grad=True)
    one(pipeline, "c", x=x).sum().backward()
    assert x.grad.dtype == torch.float64


def test_an_input_may_be_an_output(pipeline):
    x = torch.randn(2, 4, requires_grad=True)
    (one(pipeline, "x", x=x) * 2).sum().backward()
    assert_close(x.grad, torch.full((2, 4), 2.0))


def test_workers_are_separate_processes_that_share_the_cores(pipeline, ray_cluster):
    facts = pipeline.compute({"any": 0.0}, ["cpu_facts", "facts"]).values()
    workers = pipeline.workers()
    assert [each["pid"] for each in facts] == [worker["pid"] for worker in workers]
    assert [(w["declared_device"], w["name"]) for w in workers] == [
        ("cpu", "cpu"),
        ("cuda", "cuda"),
    ]
    share = max(1, int(ray_cluster.resources().nodes[0].cpus) // 2)
    assert [each["threads"] for each in facts] == [share, share]


def test_train_and_eval_reach_the_actors(pipeline):
    assert not pipeline.training
    assert one(pipeline.train(), "facts", any=0.0)["training"]
    assert not one(pipeline.eval(), "facts", any=0.0)["training"]


def test_several_forwards_wait_for_their_backward(pipeline, oracle):
    inputs = [torch.randn(2, 4, requires_grad=True) for _ in range(100)]
    outputs = [one(pipeline, "c", x=x) for x in inputs]
    for x, output in reversed(list(zip(inputs, outputs, strict=True))):
        output.square().sum().backward()
        assert_close(x.grad, torch.autograd.grad(oracle({"x": x})["c"].square().sum(), x)[0])
    assert runs_held(pipeline) == 0


def test_threads_each_get_their_own_answer(pipeline, oracle):
    def check(rows):
        x = torch.randn(rows, 4, requires_grad=True)
        got, expected = one(pipeline, "c", x=x), oracle({"x": x})["c"]
        assert_close(got, expected)
        assert_close(*(torch.autograd.grad(each.square().sum(), x) for each in (got, expected)))

    with ThreadPoolExecutor(8) as threads:
        list(threads.map(check, [1, 7, 5000, 70_000] * 20))


def test_autograd_grad_leaves_the_weights_alone(pipeline, oracle):
    x = torch.randn(2, 4, requires_grad=True)
    torch.autograd.grad(one(pipeline, "c", x=x).sum(), x)
    assert set(pipeline.gradients().values()) == {None}


def test_second_derivatives_are_refused(pipeline):
    x = torch.ones(3, requires_grad=True)
    with pytest.raises(ModuleError, match="create_graph"):
        torch.autograd.grad(one(pipeline, "doubled", any=x).sum(), x, create_graph=True)


def test_a_second_backward_needs_retain_graph(pipeline):
    x = torch.ones(3, requires_grad=True)
    total = one(pipeline, "doubled", any=x).sum()
    total.backward(retain_graph=True)
    total.backward()
    assert_close(x.grad, torch.full((3,), 4.0))
    with pytest.raises(ModuleError, match="retain_graph=True"):
        total.backward()


def test_no_later_call_changes_a_held_result(pipeline):
    held = [one(pipeline, "far", any=torch.full((1 << 19,), float(n))) for n in range(40)]
    assert [each.unique().tolist() for each in held] == [[n] for n in range(40)]


def test_dropped_outputs_and_errors_free_their_activations(pipeline):
    for _ in range(5):
        one(pipeline, "c", x=torch.ones(2, 4))
        with pytest.raises(ModuleError):
            one(pipeline, "back", any=torch.tensor([float(Moody.RAISE)], requires_grad=True))
    assert runs_held(pipeline) == 0


def test_a_module_that_raises_is_named_in_one_line(pipeline):
    with pytest.raises(ModuleError) as caught:
        one(pipeline, "back", any=[Moody.RAISE])
    assert (
        str(caught.value) == f"module 'moody' ({own('Moody')}) raised ValueError: not in the mood"
    )
    assert one(pipeline, "back", any=[1.0]).item() == 1


def test_an_error_in_backward_reaches_the_caller(pipeline):
    x = torch.tensor([float(Moody.RAISE_IN_BACKWARD)], requires_grad=True)
    with pytest.raises(ModuleError, match="backward through 'moody' raised ZeroDivisionError"):
        one(pipeline, "back", any=x).backward()
    assert runs_held(pipeline) == 0


def test_a_vast_result_is_refused_before_it_is_made(pipeline):
    with pytest.raises(TooLargeError, match="'vast' has 4,000,000,000,000 bytes"):
        one(pipeline, "vast", any=[1.0])


def test_a_full_window_on_a_loop_of_workers_does_not_deadlock(pipeline):
    inputs = [torch.full((7000,), n / 1000) for n in range(5 * dispatcher.MOST_RUNS)]
    pipeline.submit({"any": [Moody.DAWDLE]}, outputs=["back"])
    futures = [pipeline.submit({"any": x}, outputs=["back"]) for x in inputs]
    assert_close([future.result(60)["back"] for future in futures], inputs)


def test_a_late_or_cancelled_run_ends_and_the_next_works(pipeline):
    late = pipeline.submit({"any": [Moody.DAWDLE]}, outputs=["back"], timeout=0.1)
    cancelled = pipeline.submit({"any": [Moody.DAWDLE]}, outputs=["back"])
    assert cancelled.cancel()
    with pytest.raises(DeadlineError, match=r"0\.1 s"):
        late.result(60)
    assert runs_held(pipeline) == 0


def test_a_futures_callback_may_wait_for_the_pipeline(pipeline):
    answers = queue.SimpleQueue()
    first = pipeline.submit({"any": [Moody.DAWDLE]}, outputs=["back"])
    first.add_done_callback(lambda _: answers.put(one(pipeline, "back", any=[2.0])))
    assert answers.get(timeout=60).tolist() == [2.0]


def test_state_dict_round_trips_also_through_a_parent(pipeline):
    parent = nn.ModuleDict({"inner": pipeline, "head": nn.Linear(4, 1)})
    before = parent.state_dict()
    assert list(before)[:3] == ["inner.a.weight", "inner.a.bias", "inner.c.weight"]
    parent.load_state_dict({name: each * 0 for name, each in before.items()})
    assert not one(pipeline, "c", x=torch.ones(1, 4)).any()
    parent.load_state_dict(before)
    assert_close(parent.state_dict(), before, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"c.bias": torch.zeros(5)}, r"'c.bias' has shape \[5\] .* needs \[4\]"),
        ({"c.bais": torch.zeros(4)}, "did you mean 'c.bias'"),
        ({"c.bias": None}, "lacks the weight 'c.bias'"),
    ],
)
def test_wrong_weights_change_nothing(pipeline, change, message):
    before = pipeline.state_dict()
    wrong = {name: each + 1 for name, each in before.items()} | change
    with pytest.raises(InputError, match=message):
        pipeline.load_state_dict({name: each for name, each in wrong.items() if each is not None})
    assert_close(pipeline.state_dict(), before, rtol=0, atol=0)


def test_new_weights_take_effect_between_requests(pipeline, oracle):
    old, x = pipeline.state_dict(), torch.randn(1, 4)
    new = {name: each + 1 for name, each in old.items()}
    answers = set()
    with ThreadPoolExecutor(1) as thread:
        swaps = [thread.submit(pipeline.load_state_dict, each) for each in [new, old] * 5]
        while not swaps[-1].done():
            futures = [pipeline.submit({"x": x}, outputs=["c"]) for _ in range(8)]
            answers |= {tuple(future.result()["c"][0].tolist()) for future in futures}
    assert [swap.exception() for swap in swaps] == [None] * 10
    assert len(answers) == 2
