import subprocess
import sys

SCRIPT = """
import sys

for package in ("ray", "pydantic", "numpy", "fastapi", "yaml", "safetensors", "cuda"):
    sys.modules[package] = None  # makes importing it an error

import torch
import hetero

model = torch.nn.Sequential(
    hetero.DontCast(torch.nn.Linear(4, 4), cast_in=True),
    hetero.CudaAdapter(torch.nn.Linear(4, 4)),
    hetero.L1Penalty(0.1),
    hetero.L1Cost(),
).double()
x = torch.ones(100_000, 4, dtype=torch.float64, requires_grad=True)
model(x).backward()
y = hetero.apply_(hetero.convert(torch.arange(3), "torch.FloatTensor"), lambda item: -item)
cost, signs = hetero.exec_via_cpu(hetero.l1_cost_and_grad, hetero.const(y))
print(hetero.type_name(x.grad), cost.item(), signs.tolist())
"""


def test_the_adapters_and_the_l1_cost_need_torch_alone():
    result = subprocess.run([sys.executable, "-c", SCRIPT], capture_output=True, text=True)
    assert result.stdout == "torch.DoubleTensor 3.0 [0.0, -1.0, -1.0]\n", result.stderr
