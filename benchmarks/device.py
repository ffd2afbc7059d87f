"""Runs the core of the tests and the benchmark on this machine's accelerator, in ten minutes.

The figures of real models go to `models.json` and `models.md` in the folder, under the device's
name, and those of single ops to `ops.json` and `ops.md`.
"""

import argparse
import importlib.util
import os
import subprocess
import sys
from pathlib import Path

TESTS = [
    "tests/contract/test_accuracy.py::test_value_and_derivative_are_within_the_promised_ulp",
    "tests/contract/test_values.py::test_half_precision_is_rounded_once",
    "tests/contract/test_values.py::test_finite_input_gives_no_nan",
    "tests/contract/test_values.py::test_masked_entries_might_as_well_be_absent",
    "tests/fused_losses/test_strategies.py",
    "tests/ops/test_softmax.py",
    "tests/ops/geometry/test_norms.py",
    "tests/ops/geometry/test_std.py",
    "tests/ops/losses/test_divergences.py",
]
_TEST_SECONDS = 120
#: The cases of each race, and the minutes after which it starts no other.
_RACES = {"models": ("real", 3.5), "ops": ("^(?!head|decoder|conv|metric|transformer)", 2.5)}
_PEERS = ["control", "roofline", "tokamax", "PyTorch", "torch.compile", "DyNet"]


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.device", description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument(
        "--quick", action="store_true", help="a sample of the tests, and tiny races"
    )
    args = parser.parse_args()
    args.folder.mkdir(parents=True, exist_ok=True)
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"

    # One process owns a TPU; a GPU is shared.
    workers = 0 if importlib.util.find_spec("libtpu") else min(8, os.cpu_count() or 1)
    pytest = ["pytest", "-q", "--tb=short", f"-n{workers}", *TESTS, *["--full"] * (not args.quick)]
    tests = subprocess.run(["timeout", "-sINT", str(_TEST_SECONDS), sys.executable, "-m", *pytest])

    race = [sys.executable, "-m", "benchmarks", "--sizes", "32M", "--dtypes", "bfloat16"]
    race += ["--no-overheads", "--skip", *_PEERS, *["--quick"] * args.quick]
    codes = [tests.returncode]
    for name, (pattern, minutes) in _RACES.items():
        files = ["--json", args.folder / f"{name}.json", "--tables", args.folder / f"{name}.md"]
        chosen = ["--op", pattern, "--minutes", str(minutes)]
        codes.append(subprocess.run([*race, *chosen, *files]).returncode)
    return max(map(abs, codes))


if __name__ == "__main__":
    sys.exit(main())
