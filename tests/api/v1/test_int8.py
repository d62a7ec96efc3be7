"""8-bit weights behind a real server."""

import torch
from torch.nn import functional
from torch.testing import assert_close

from tests.api.support import one_module


def test_uploaded_floats_are_rounded_by_an_edit_and_by_a_later_upload(rest_server, client):
    spec = one_module("Linear", {"in_features": 32, "out_features": 8}, name="int8")
    given, x = {"y.weight": torch.randn(8, 32), "y.bias": torch.randn(8)}, torch.randn(3, 32)
    step = given["y.weight"].abs().amax(1, keepdim=True) / 127
    weight = (given["y.weight"] / step).round() * step
    rest_server.create(spec)
    try:
        client.load_state_dict("int8", given)
        client.replace("int8", spec | {"modules": [spec["modules"][0] | {"quantize": "int8"}]})
        assert_close(client.run("int8", x=x)["y"], functional.linear(x, weight, given["y.bias"]))
        client.load_state_dict("int8", {name: 2 * value for name, value in given.items()})
        assert_close(client.state_dict("int8")["y.weight"], 2 * weight)
    finally:
        client.delete("int8")
