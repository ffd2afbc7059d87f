"""Races each op against its peers, and prints the ratios."""

import argparse
import importlib.metadata
import itertools
import json
import math
import os
import platform
import re
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
from tqdm import tqdm

from benchmarks import report
from benchmarks.cases import CASES, REAL, SIZES, Case
from benchmarks.chunked import CHUNKED
from benchmarks.compilers import TARGETS
from benchmarks.estimates import estimate
from benchmarks.guarded import GUARDED
from benchmarks.models import MODELS
from benchmarks.race import ENTRANTS, TOLERANCES, overheads, pose, race
from benchmarks.results import Run
from benchmarks.steps import STEPS
from benchmarks.summary import summary
from benchmarks.unchanged import AGAINST_A_LOOP, AT_REAL_SIZE

# Without these, glibc returns every large array to the system, and the page faults of taking
# it back outweigh the op. It reads them when a process starts.
_ALLOCATOR = {
    "MALLOC_MMAP_MAX_": "0",
    "MALLOC_TRIM_THRESHOLD_": "4000000000",
    "MALLOC_ARENA_MAX": "1",
}
_ALL = CASES + CHUNKED + STEPS + GUARDED + AGAINST_A_LOOP + MODELS + AT_REAL_SIZE


def _arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    add = parser.add_argument
    add("--op", default="", metavar="REGEX", help="only the cases whose name or group matches")
    add("--quick", action="store_true", help="tiny inputs and one round, to look for errors")
    add("--thorough", action="store_true", help="race slow ops and entrants in every setting")
    add("--sizes", nargs="+", choices=SIZES, help="elements of an input")
    add("--dtypes", nargs="+", choices=TOLERANCES)
    add("--skip", nargs="+", choices=list(ENTRANTS)[2:], default=[], help="entrants to leave out")
    add("--rounds", type=int, default=15, help="timed samples of each entrant (default 15)")
    add("--json", type=Path, metavar="FILE", help="write all figures here")
    add("--tables", type=Path, metavar="FILE", help="write the tables here, in Markdown")
    add("--chart", type=Path, metavar="FILE", help="draw the chart here")
    add("--load", type=Path, nargs="+", metavar="FILE", help="report on saved runs; race nothing")
    add("--target", choices=TARGETS, help="compile for this accelerator, and estimate; run nothing")
    add("--summary", type=Path, metavar="FILE", help="write the manual's short table here")
    add("--no-overheads", action="store_true", help="leave out compile times and eager calls")
    add("--minutes", type=float, default=math.inf, help="start no case after this long")
    args = parser.parse_args()
    args.sizes = args.sizes or ([REAL] if args.target else ["64K", "16M"])
    args.dtypes = args.dtypes or (["bfloat16"] if args.target else list(TOLERANCES))
    if args.quick:
        args.sizes, args.rounds = ["256"], 1
    if args.load and args.json:
        parser.error("--json saves a new run, so it cannot go with --load")
    if args.target and (args.load or args.chart):
        parser.error("--target makes new estimates, so it cannot go with --load or --chart")
    if args.rounds < 1:
        parser.error("--rounds must be positive")
    try:
        args.cases = [c for c in _ALL if re.search(args.op, c.name) or args.op == c.group]
    except re.error as error:
        parser.error(f"--op must be a regular expression: {error}")
    if args.target:  # an estimate knows neither cuSOLVER nor how many chunks a mask would skip
        only_run = ("step", "matrix", "chunk")
        args.cases = [c for c in args.cases if c.group not in only_run and not c.masked]
    else:  # meshes are only estimated
        args.cases = [c for c in args.cases if c.mesh is None]
    if not args.cases:
        parser.error(f"--op matches none of: {', '.join(c.name for c in _ALL)}")
    if REAL not in args.sizes and not args.quick:
        args.cases = [c for c in args.cases if c.group != "real"]
        if not args.cases:
            parser.error(f"--op matches only real models, which need --sizes {REAL}")
    args.sizes.sort(key=SIZES.__getitem__)
    for file in filter(None, (args.json, args.tables, args.summary, args.chart)):
        if not file.parent.is_dir():
            parser.error(f"cannot write {file}: there is no such folder")
    return args


def _machine() -> dict[str, Any]:
    device = jax.devices()[0].device_kind
    if jax.default_backend() == "cpu":
        info = Path("/proc/cpuinfo")
        model = re.search(r"model name\s*: (.*)", info.read_text() if info.exists() else "")
        device = f"{model[1] if model else platform.processor()}, {os.cpu_count()} cores"
    installed = {d.name.lower(): d.version for d in importlib.metadata.distributions()}
    packages = ("jax", "flax", "optax", "torch", "dynet38", "tokamax")
    versions = {name: installed[name] for name in packages if name in installed}
    machine = {"device": device, "backend": jax.default_backend(), "versions": versions}
    return {**machine, "python": platform.python_version(), "overheads": {}}


def _settings(case: Case, args: argparse.Namespace) -> Iterator[tuple[str, str, list[str]]]:
    """The size, dtype and entrants of each race. The slow ones run in the main setting only."""
    names = [name for name in ENTRANTS if name not in args.skip]
    # In bfloat16 each layer of these rounds, so float64 could not vouch for it.
    if case.group in ("step", "guard", "chunk"):
        yield args.sizes[-1], "float32", names
        return
    if case.group == "real":
        yield args.sizes[-1], "float32" if args.quick else "bfloat16", names
        return
    for setting in itertools.product(args.sizes, args.dtypes):
        if args.thorough or setting == (args.sizes[-1], args.dtypes[0]):
            yield *setting, names
        elif case.group != "chunked" or args.quick:
            slow = ("torch.compile",) if setting[1] == "float32" else ("torch.compile", "PyTorch")
            yield *setting, [name for name in names if name not in slow]


def _run(args: argparse.Namespace) -> dict[str, Any]:
    run: dict[str, Any] = {**_machine(), "races": []}
    deadline = time.monotonic() + 60 * args.minutes
    with tqdm(args.cases, unit="case") as progress:
        for case in progress:
            if run["races"] and time.monotonic() > deadline:
                progress.write(f"Out of time: {case.name} is left out.", sys.stderr)
                continue
            progress.set_description(case.name)
            for size, dtype, names in _settings(case, args):
                figures = race(pose(case, size, dtype), names, args.rounds)
                label = {"case": case.name, "group": case.group, "size": size, "dtype": dtype}
                run["races"].append({**label, "entrants": figures})
            if not args.no_overheads and case.group != "real":
                run["overheads"][case.name] = overheads(case, args.sizes[-1], args.rounds)
            if args.json:  # after each case, so that an interrupted run keeps its figures
                args.json.write_text(json.dumps(run))
    return run


def _estimate(args: argparse.Namespace) -> dict[str, Any]:
    races = estimate(args.target, args.cases, args.sizes[-1], args.dtypes[0])
    device = f"{TARGETS[args.target][0]}, estimated"
    run = {**_machine(), "device": device, "target": args.target, "races": races}
    if args.json:
        args.json.write_text(json.dumps(run))
    return run


def main() -> None:
    args = _arguments()
    if args.load:
        runs = [Run(json.loads(file.read_text())) for file in args.load]
    elif args.target:
        runs = [Run(_estimate(args))]
    else:
        if sys.platform == "linux" and not _ALLOCATOR.keys() <= os.environ.keys():
            os.execve(sys.executable, sys.orig_argv, _ALLOCATOR | dict(os.environ))
        runs = [Run(_run(args))]
    tables = report.tables(runs)
    print(tables)
    if args.tables:
        report.write(tables, args.tables)
    if args.summary:
        report.write(summary(runs), args.summary)
    if args.chart:
        from benchmarks.chart import chart  # the only part that needs matplotlib

        chart(runs).savefig(args.chart, dpi=100)


if __name__ == "__main__":
    main()
