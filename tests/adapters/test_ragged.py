import subprocess
import sys

SCRIPT = """
import torch
from hetero.adapters import ragged

rows = ragged.with_lengths(torch.arange(3), torch.tensor([1, 2]))
print([row.tolist() for row in rows.unbind()])
"""


def test_making_a_jagged_tensor_prints_no_warning():
    result = subprocess.run([sys.executable, "-c", SCRIPT], capture_output=True, text=True)
    assert (result.stdout, result.stderr) == ("[[0], [1, 2]]\n", "")
