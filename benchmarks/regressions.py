"""Fails if an op does not compile for an accelerator, or if a headline estimate has got worse.

The figures come from a compiler, so they do not vary between runs. They are those of jaxops alone,
and stand in `<target>.json`. A target without such a file is only compiled for.
"""

import argparse
import json
import sys
from pathlib import Path

from benchmarks import compilers
from benchmarks.cases import REAL
from benchmarks.estimates import compile_rows, figures
from benchmarks.guarded import GUARDED
from benchmarks.models import MODELS
from benchmarks.unchanged import AT_REAL_SIZE

_SLACK = 1.01
Figures = dict[str, dict[str, int]]


def worse(found: Figures, recorded: Figures) -> list[str]:
    """A sentence for each figure that has grown, and for each case that only one side has."""
    lines = [f"{case}: estimated or recorded, but not both" for case in found.keys() ^ recorded]
    for case in found.keys() & recorded:
        for name, old in recorded[case].items():
            if found[case][name] > old * _SLACK:
                lines.append(f"{case}: {found[case][name]} {name}, where {old} are recorded")
    return sorted(lines)


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.regressions", description=__doc__)
    parser.add_argument("target", choices=compilers.TARGETS)
    parser.add_argument("--record", action="store_true", help="keep today's figures instead")
    args = parser.parse_args()
    devices = compilers.devices(args.target)
    file = Path(__file__).with_name(f"{args.target}.json")
    if not args.record:
        compile_rows(devices)
        if not file.exists():
            return 0
    found: Figures = {}
    for case in MODELS + GUARDED + AT_REAL_SIZE:
        if case.mesh is None or case.mesh.size == len(devices):
            each = figures(devices, case, case.ours, REAL, "bfloat16")
            found[case.name] = {
                "microseconds": round(each["vjp"] * 1e6),
                "MiB of temporaries": each["temporary_bytes"] >> 20,
                "MiB sent": int(each.get("sent_bytes", 0)) >> 20,
                "branches": each["branches"],
            }
            print(case.name, found[case.name], flush=True)
    if args.record:
        rows = (f"{json.dumps(case)}: {json.dumps(each)}" for case, each in found.items())
        file.write_text("{\n" + ",\n".join(rows) + "\n}\n")
        return 0
    lines = worse(found, json.loads(file.read_text()))
    print("\n".join(lines) or "No estimate has got worse.")
    return bool(lines)


if __name__ == "__main__":
    sys.exit(main())
