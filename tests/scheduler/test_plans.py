import json
from dataclasses import astuple, replace
from xml.etree import ElementTree

from hypothesis import given, settings
from hypothesis import strategies as st

from hetero.scheduler import schedule, to_json, to_svg
from hetero.scheduler.plan import CALLER
from hetero.spec import load_spec
from tests.scheduler.clusters import LAPTOP, cluster, node
from tests.spec.test_fields import DIGITS, spec_of

DIGITS_TABLE = """\
Pipeline digits

Worker  Device                    Node    CPUs  Threads  GPUs
cpu     cpu                       laptop  0.05  1        -
cuda    cpu (fallback from cuda)  laptop  0.05  1        -

Stage  Worker  Modules
0      cpu     scaled
1      cuda    encoded, code, decoded, error, sparsity

Crossing  From      To        Link           Cast
pixels    caller    0 (cpu)   shared-memory  float32 → float64
scaled    0 (cpu)   1 (cuda)  shared-memory  float64 → float32
error     1 (cuda)  caller    shared-memory  -
sparsity  1 (cuda)  caller    shared-memory  -

Note: worker 'cuda' is declared on cuda but runs on the CPU, as the cluster has no GPU \
(fallback: cpu)."""


def plan_of(*modules, resources=LAPTOP, **fields):
    return schedule(load_spec(spec_of(*modules, fallback="cpu", **fields)), resources)


def test_the_digits_table():
    assert str(schedule(load_spec(DIGITS), LAPTOP)) == DIGITS_TABLE


def test_the_table_shows_who_shares_a_gpu():
    modules = [{"name": name, "worker": name, "device": "cuda"} for name in "abc"]
    workers = {name: {"gpus": 0.4} for name in "abc"}
    table = str(plan_of(*modules, workers=workers, resources=cluster(node("n", gpus=2))))
    assert table.count("0.4 on GPU 0 (0.8 reserved)") == 2
    assert "0.4 on GPU 1 (0.4 reserved)" in table and "fallback" not in table


def test_json_holds_the_whole_plan():
    described = to_json(schedule(load_spec(DIGITS), LAPTOP))
    assert json.loads(json.dumps(described)) == described
    assert described["stages"][0] == {
        "index": 0,
        "worker": "cpu",
        "depth": 0,
        "modules": ["scaled"],
    }
    assert "runs on the CPU" in described["notes"][0]


def test_gpu_cpu_gpu_is_two_stages_on_one_worker():
    plan = plan_of(
        {"name": "a", "device": "cuda"},
        {"name": "b", "device": "cpu", "inputs": "a.0"},
        {"name": "c", "device": "cuda", "inputs": ["b", "a.1", "b"]},
        {"name": "cost"},
        outputs=["c.key", "x"],
        loss="cost",
    )
    assert list(map(astuple, plan.stages)) == [
        (0, "cuda", 0, ("a",)),
        (1, "cpu", 1, ("b",)),
        (2, "cuda", 2, ("c", "cost")),
    ]
    assert [astuple(crossing)[:4] for crossing in plan.crossings] == [
        ("x", CALLER, 0, "shared-memory"),
        ("a.0", 0, 1, "shared-memory"),
        ("b", 1, 2, "shared-memory"),
        ("a.1", 0, 2, None),
        ("c.key", 2, CALLER, "shared-memory"),
        ("cost", 2, CALLER, "shared-memory"),
    ]


def test_links_follow_the_nodes():
    spec = load_spec(DIGITS)
    apart = cluster(node("head"), node("gpu", gpus=1))
    links = [crossing.link for crossing in schedule(spec, apart).crossings]
    assert links == ["ray", "shared-memory", "ray", "ray"]
    without = replace(LAPTOP, shared_memory=False)
    assert {crossing.link for crossing in schedule(spec, without).crossings} == {"ray"}


def test_casts_follow_the_adapter_rule():
    plan = plan_of(
        {"name": "a", "worker": "a", "dtype": "float16"},
        {"name": "b", "worker": "b", "dtype": "float64", "cast_out": False},
        {"name": "c", "worker": "c", "cast_in": False},
        {"name": "d", "worker": "d", "type": "Cast", "args": {"dtype": "half"}},
        {"name": "e", "worker": "e"},
        inputs={"x": {"dtype": "int64"}},
    )
    assert {crossing.value: crossing.cast for crossing in plan.crossings} == {
        "x": None,
        "a": "float16 → float32 → float64",
        "b": None,
        "c": "float64 → float32",
        "d": "float16 → float32",
        "e": None,
    }


def texts_in(svg):
    return [element.text for element in ElementTree.fromstring(svg).iterfind(".//{*}text")]


def test_the_drawing_shows_casts_and_the_slowest_stage():
    texts = texts_in(to_svg(schedule(load_spec(DIGITS), LAPTOP), {0: 0.001, 1: 0.0025}))
    assert {"encoded", "float64 → float32", "1.00 ms", "2.50 ms, slowest"} <= set(texts)


def test_names_in_the_drawing_stay_text():
    assert "a.<b>&" in texts_in(to_svg(plan_of({"name": "a"}, outputs=["a.<b>&"])))


def test_the_drawing_grows_to_hold_every_name_whole():
    names = ["x" * 100, "名" * 100, *(f"layer{number}" for number in range(40))]
    svg = to_svg(plan_of(*({"name": name} for name in names), outputs=names))
    assert all(texts_in(svg).count(name) == 2 for name in names)  # in its box, and on the arrow
    assert int(ElementTree.fromstring(svg).get("width")) > 100 * 12  # the font's size


def test_a_key_that_xml_cannot_hold_is_drawn_escaped():
    plan = plan_of({"name": "a", "device_map": {"\x01": "cpu"}})
    assert "a.\\x01" in texts_in(to_svg(plan))


@st.composite
def random_modules(draw):
    modules = []
    for index in range(draw(st.integers(1, 10))):
        earlier = ["x", *(module["name"] for module in modules)]
        inputs = draw(st.lists(st.sampled_from(earlier), max_size=3))
        modules.append(
            {"name": f"m{index}", "inputs": inputs, "worker": draw(st.sampled_from("abc"))}
        )
    return draw(st.permutations(modules))


@settings(max_examples=100, deadline=None, derandomize=True)
@given(random_modules())
def test_each_module_finds_its_inputs_in_its_stage_or_crossing_into_it(modules):
    plan = plan_of(*modules)
    inputs_of = {module["name"]: module["inputs"] for module in modules}
    assert sorted(name for stage in plan.stages for name in stage.modules) == sorted(inputs_of)
    for stage in plan.stages:
        arriving = [crossing for crossing in plan.crossings if crossing.target == stage.index]
        assert all(crossing.source < stage.index for crossing in arriving)
        at_hand = {crossing.value for crossing in arriving}
        for name in stage.modules:
            assert at_hand >= set(inputs_of[name])
            at_hand.add(name)
    texts = ElementTree.fromstring(to_svg(plan)).findall(".//{*}text")
    assert len({(text.get("x"), text.get("y")) for text in texts}) == len(texts)
