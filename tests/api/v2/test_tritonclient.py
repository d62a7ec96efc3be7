"""An unchanged tritonclient program, against a real server."""

import ml_dtypes
import numpy as np
import pytest
import safetensors.numpy
from tritonclient.http import InferInput, InferRequestedOutput
from tritonclient.utils import InferenceServerException, np_to_triton_dtype, triton_to_np_dtype

import hetero
from tests.api.v2.pipelines import TORCH_NAMES

NUMERIC = [datatype for datatype in TORCH_NAMES if datatype != "BYTES"]
TEXTS = np.array(["plain", "", "naïve ☃", 'a "NaN" and NaN'], dtype=object)


def as_input(name, array, binary=True):
    tensor = InferInput(name, list(array.shape), np_to_triton_dtype(array.dtype))
    return tensor.set_data_from_numpy(array, binary_data=binary)


def echo(triton, array, binary=True, **options):
    datatype = np_to_triton_dtype(array.dtype)
    output = InferRequestedOutput(f"{datatype}_out", binary_data=binary)
    result = triton.infer("echo", [as_input(datatype, array, binary)], outputs=[output], **options)
    assert result.get_output(output.name())["datatype"] == datatype
    assert ("data" in result.get_output(output.name())) != binary
    return result.as_numpy(output.name())


def extremes(datatype):
    dtype = np.dtype(triton_to_np_dtype(datatype))
    if datatype == "BOOL":
        return np.array([[True, False, True]])
    if dtype.kind in "iu":
        return np.array([[np.iinfo(dtype).min, 1, np.iinfo(dtype).max]], dtype)
    limits = ml_dtypes.finfo(dtype)
    return np.array([[limits.min, -0.0, 0.1], [np.nan, np.inf, -np.inf]], dtype)


@pytest.fixture
def linear(server):
    weights = safetensors.numpy.load(server.http.get("/v1/pipelines/linear/weights").content)
    return lambda x: x @ weights["y.weight"].T + weights["y.bias"]


def test_health(triton):
    assert triton.is_server_live()
    assert triton.is_server_ready()
    assert triton.is_model_ready("linear")
    assert triton.is_model_ready("linear", "1")
    assert not triton.is_model_ready("linear", "2")
    assert not triton.is_model_ready("absent")


def test_metadata(triton):
    server = triton.get_server_metadata()
    assert (server["name"], server["version"]) == ("hetero", hetero.__version__)
    assert "binary_tensor_data" in server["extensions"]
    model = triton.get_model_metadata("linear")
    assert model["inputs"] == [{"name": "x", "datatype": "FP32", "shape": [-1, 4]}]
    assert model["outputs"] == [{"name": "y", "datatype": "FP32", "shape": [-1, 3]}]
    assert triton.get_model_metadata("linear", "1") == model


def test_metadata_says_which_shapes_are_not_known(triton):
    model = triton.get_model_metadata("echo")
    assert {"name": "BYTES", "datatype": "BYTES", "shape": [-1]} in model["inputs"]
    assert "shouted" in model["properties"]["unknown_shapes"].split(",")


def test_configuration_leaves_the_row_axis_out_of_a_model_that_batches(triton):
    configuration = triton.get_model_config("linear")
    assert configuration["max_batch_size"] == 8
    assert configuration["input"] == [{"name": "x", "data_type": "TYPE_FP32", "dims": [4]}]
    assert configuration["dynamic_batching"] == {"max_queue_delay_microseconds": 5000}
    unbatched = triton.get_model_config("echo", "1")
    assert unbatched["max_batch_size"] == 0
    assert {"name": "BYTES", "data_type": "TYPE_STRING", "dims": [-1]} in unbatched["input"]


def test_repository_index(triton):
    assert sorted(triton.get_model_repository_index(), key=lambda entry: entry["name"]) == [
        {"name": "echo", "version": "1", "state": "READY"},
        {"name": "linear", "version": "1", "state": "READY"},
    ]


def test_statistics_count_rows_runs_and_failures(triton):
    def counts():
        (model,) = triton.get_inference_statistics("linear")["model_stats"]
        success, fail = (model["inference_stats"][key]["count"] for key in ("success", "fail"))
        return np.array([model["inference_count"], model["execution_count"], success, fail])

    before = counts()
    triton.infer("linear", [as_input("x", np.ones((5, 4), np.float32))])
    with pytest.raises(InferenceServerException):
        triton.infer("linear", [as_input("x", np.ones((5, 9), np.float32))])
    assert (counts() - before).tolist() == [5, 1, 1, 1]
    everything = triton.get_inference_statistics()["model_stats"]
    assert {model["name"] for model in everything} == {"echo", "linear"}


@pytest.mark.parametrize(
    ("datatype", "binary"),
    [(name, binary) for name in NUMERIC for binary in (True, False) if binary or name != "BF16"],
)
def test_every_datatype_keeps_its_bits(triton, datatype, binary):
    array = extremes(datatype)
    answer = echo(triton, array, binary)
    assert (answer.shape, answer.tobytes()) == (array.shape, array.tobytes())


@pytest.mark.parametrize("binary", [True, False])
@pytest.mark.parametrize("shape", [(), (0,), (0, 4), (2, 1, 3), (300, 500)])
def test_every_shape_comes_back(triton, shape, binary):
    array = np.random.default_rng(0).standard_normal(shape, np.float32)
    np.testing.assert_array_equal(echo(triton, array, binary), array, strict=True)


@pytest.mark.parametrize("binary", [True, False])
@pytest.mark.parametrize("texts", [TEXTS, TEXTS.reshape(-1, 1), TEXTS[:0]])
def test_texts(triton, texts, binary):
    expected = [text.encode() if binary else text for text in texts.flat]
    assert echo(triton, texts, binary).tolist() == expected


def test_binary_and_json_tensors_mix_in_one_request(triton):
    arrays = {"UINT8": extremes("UINT8"), "INT32": extremes("INT32"), "FP64": extremes("FP64")}
    inputs = [as_input(name, array, binary=name != "INT32") for name, array in arrays.items()]
    outputs = [InferRequestedOutput(f"{name}_out", name != "UINT8") for name in reversed(arrays)]
    result = triton.infer("echo", inputs, outputs=outputs, request_id="mine")
    assert result.get_response()["id"] == "mine"
    names = [output["name"] for output in result.get_response()["outputs"]]
    assert names == ["FP64_out", "INT32_out", "UINT8_out"]
    for name, array in arrays.items():
        np.testing.assert_array_equal(result.as_numpy(f"{name}_out"), array, strict=True)


@pytest.mark.parametrize(
    ("asked", "given"),
    [("shouted", ["shouted.texts", "shouted.lengths"]), ("shouted.lengths", ["shouted.lengths"])],
)
def test_a_nested_output_is_given_in_parts(triton, asked, given):
    result = triton.infer("echo", [as_input("BYTES", TEXTS)], outputs=[InferRequestedOutput(asked)])
    assert [output["name"] for output in result.get_response()["outputs"]] == given
    assert result.as_numpy("shouted.lengths").tolist() == [*map(len, TEXTS)]


@pytest.mark.parametrize("binary", [True, False])
@pytest.mark.parametrize("sent", [None, "gzip", "deflate"])
@pytest.mark.parametrize("received", [None, "gzip", "deflate"])
def test_compression(triton, binary, sent, received):
    array = np.arange(40_000, dtype=np.float32)
    options = {"request_compression_algorithm": sent, "response_compression_algorithm": received}
    np.testing.assert_array_equal(echo(triton, array, binary, **options), array)


def test_sixteen_mebibytes(triton):
    array = np.random.default_rng(0).standard_normal(4 << 20, np.float32)
    assert np.array_equal(echo(triton, array), array)


def test_concurrent_callers_each_get_their_own_rows(triton, linear):
    arrays = [np.full((1 + index % 3, 4), index, np.float32) for index in range(48)]
    requests = [triton.async_infer("linear", [as_input("x", x)], "1") for x in arrays]
    for request, x in zip(requests, arrays, strict=True):
        np.testing.assert_allclose(request.get_result().as_numpy("y"), linear(x), atol=1e-4)


def test_an_input_is_converted_to_its_declared_type(triton, linear):
    x = np.arange(8, dtype=np.uint16).reshape(2, 4)
    answer = triton.infer("linear", [as_input("x", x)]).as_numpy("y")
    np.testing.assert_allclose(answer, linear(x), atol=1e-5)


def test_timeout_is_in_microseconds(triton):
    nap = [as_input("FP32", np.array(0.3, np.float32))]
    outputs = [InferRequestedOutput("rested")]
    with pytest.raises(InferenceServerException, match=r"within 0\.05 s") as raised:
        triton.infer("echo", nap, outputs=outputs, timeout=50_000)
    assert raised.value.status() == "504"
    answer = triton.infer("echo", nap, outputs=outputs, timeout=50_000_000)
    assert answer.as_numpy("rested") == np.float32(0.3)


@pytest.mark.parametrize(
    "options",
    [
        {"sequence_id": 7},
        {"sequence_id": 7, "sequence_start": True},
        {"sequence_id": "mine", "sequence_end": True},
    ],
)
def test_a_part_of_a_sequence_is_refused(triton, options):
    x = extremes("INT32")
    echo(triton, x)  # so that the shape has been validated
    with pytest.raises(InferenceServerException, match="no state between requests") as raised:
        echo(triton, x, **options)
    assert raised.value.status() == "422"


@pytest.mark.parametrize(
    "options",
    [
        {"sequence_id": 7, "sequence_start": True, "sequence_end": True},
        {"priority": 3},
    ],
)
def test_options_that_cannot_change_the_answer_pass(triton, options):
    assert np.array_equal(echo(triton, extremes("INT32"), **options), extremes("INT32"))


@pytest.mark.parametrize("place", ["parameters", "query_params"])
def test_an_option_that_would_have_no_effect_is_refused(triton, place):
    with pytest.raises(InferenceServerException, match=r"unknown .*temperature") as raised:
        echo(triton, extremes("INT32"), **{place: {"temperature": 2}})
    assert raised.value.status() == "422"


def test_the_client_shows_the_servers_sentence(triton):
    with pytest.raises(InferenceServerException, match="did you mean 'linear'") as raised:
        triton.infer("lineal", [as_input("x", np.ones((1, 4), np.float32))])
    assert raised.value.status() == "404"
