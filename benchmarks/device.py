"""Runs the core of the tests and the benchmark on this machine's accelerator, in eight minutes.

The figures go to `figures.json` and `figures.md` in the folder, under the device's name.
"""

import argparse
import importlib.util
import os
import subprocess
import sys
from pathlib import Path

_TESTS = [
    "tests/contract/test_accuracy.py::test_value_and_slope_are_within_the_promised_ulp",
    "tests/contract/test_values.py::test_half_precision_is_rounded_once",
    "tests/contract/test_values.py::test_finite_input_gives_no_nan",
    "tests/contract/test_values.py::test_masked_entries_might_as_well_be_absent",
    "tests/ops/test_softmax.py",
    "tests/ops/geometry/test_norms.py",
    "tests/ops/geometry/test_std.py",
    "tests/ops/losses/test_divergences.py",
]
_TEST_SECONDS, _RACE_MINUTES = 150, 4.5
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
    pytest = ["pytest", "-q", "--tb=short", f"-n{workers}", *_TESTS, *["--full"] * (not args.quick)]
    tests = subprocess.run(["timeout", "-sINT", str(_TEST_SECONDS), sys.executable, "-m", *pytest])

    race = ["--sizes", "16M", "--dtypes", "bfloat16", "--no-overheads", "--skip", *_PEERS]
    race += ["--minutes", str(_RACE_MINUTES), *["--quick"] * args.quick]
    race += ["--json", args.folder / "figures.json", "--tables", args.folder / "figures.md"]
    return (
        subprocess.run([sys.executable, "-m", "benchmarks", *race]).returncode or tests.returncode
    )


if __name__ == "__main__":
    sys.exit(main())
