"""Kill and overload a real `hetero serve` on loopback, and report what its clients saw.

Inference: eight connections keep an MLP of three workers busy, and every answer is compared with
plain PyTorch's. A random worker gets SIGKILL at a random moment. Service is back when every
connection has been answered a request that it sent after the kill; then comes the next kill.

Training: one client trains a model with dropout, BatchNorm, Adam and three micro-batches, and
repeats a request under its Idempotency-Key until it is acknowledged. Every 3 to 30 steps a worker
or, one time in three, the server gets SIGKILL; the server starts again from its state folder. The
same batches then train a new pipeline in peace, whose answers and weights must have the same bits.

Soak: capacity is what 16 connections get answered. Twice that rate is then sent, on a fixed
schedule, at a queue of 32. A figure is flat if its peak in the last tenth of the time is within
10% of its peak in the second tenth.

The seed fixes the victims, the pauses and the data. The exit status is 1 if a target is missed.
"""

import argparse
import signal
import sys
from pathlib import Path

from report import hardware, print_table, verdict

sys.path.append(str(Path(__file__).parent.parent))  # for tests.server

from faulting.inference import kill_workers_under_load
from faulting.rig import serving
from faulting.soak import soak_at_twice_capacity
from faulting.training import kill_during_training


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--inference-kills", type=int, default=100, help="0 skips the trial")
    parser.add_argument("--training-kills", type=int, default=30, help="0 skips the trial")
    parser.add_argument("--soak-seconds", type=float, default=600, help="0 skips the trial")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # unwinding stops the server
    trials = {
        "Kills under inference": (kill_workers_under_load, options.inference_kills),
        "Kills during training": (kill_during_training, options.training_kills),
        "Twice capacity": (soak_at_twice_capacity, options.soak_seconds),
    }
    print(f"{hardware('torch', 'ray')}; seed {options.seed}")
    all_met = True
    with serving() as server:
        for title, (trial, size) in trials.items():
            findings = trial(server, size, options.seed) if size > 0 else []
            if findings:
                rows = [(f.what, f.value, f.target, f.target and verdict(f.met)) for f in findings]
                print_table([title, "Found", "Target", ""], rows)
            all_met &= all(finding.met for finding in findings)
    return 0 if all_met else 1


if __name__ == "__main__":
    sys.exit(main())
