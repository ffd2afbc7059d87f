"""The temporary memory of the fused losses beside their plain forms. Nothing is run.

The programs are compiled for the CPU: a GPU would tune the largest, of 50 GB, by running it.
"""

import argparse
import re
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from benchmarks.cases import OTHER_STOCK, SIZES, Case, Function
from benchmarks.chunked import CHUNKED, Sizes
from benchmarks.report import number, table
from benchmarks.unchanged import AGAINST_A_LOOP, PLAIN

_BATCH_ELEMENTS = 8
_GROWTH = [(1, 1), (10, 1), (1, 10), (10, 10)]


def temporaries(fun: Function, case: Case, args: list[Any]) -> int:
    """The bytes that the mean of `fun` and its gradients need."""
    step = jax.value_and_grad(lambda *args: fun(*args).mean(), range(case.learned))
    return jax.jit(step).lower(*args).compile().memory_analysis().temp_size_in_bytes


def _in_parts(mapper: Callable[..., Any], fun: Function, case: Case, sizes: Sizes) -> int:
    """With the tokens in eight parts, and one kernel for all."""
    args = case.inputs(None, sizes)
    split = [x.shape[:1] == (sizes.tokens,) for x in args]

    def mapped(*args: Any) -> Any:
        pairs = list(zip(args, split, strict=True))
        parts = [x.reshape(_BATCH_ELEMENTS, -1, *x.shape[1:]) if s else None for x, s in pairs]
        return mapper(
            lambda part: fun(*(a if p is None else p for a, p in zip(args, part, strict=True))),
            parts,
        )

    return temporaries(mapped, case, args)


def under_vmap(fun: Function, case: Case, sizes: Sizes) -> int:
    return _in_parts(lambda fun, parts: jax.vmap(fun)(parts), fun, case, sizes)


def under_map(fun: Function, case: Case, sizes: Sizes) -> int:
    return _in_parts(jax.lax.map, fun, case, sizes)


def plainly(fun: Function, case: Case, sizes: Sizes) -> int:
    return temporaries(fun, case, case.inputs(None, sizes))


def with_saved_dots(fun: Function, case: Case, sizes: Sizes) -> int:
    return plainly(jax.checkpoint(fun, policy=jax.checkpoint_policies.dots_saveable), case, sizes)


def on_two_devices(fun: Function, case: Case, sizes: Sizes) -> int:
    mesh = Mesh(jax.devices("cpu")[:2], ("x",))

    def split(x: Any) -> Any:
        wanted = sizes.tokens if "contrastive" in case.op else sizes.classes
        spec = P(*("x" if n == wanted else None for n in x.shape))
        return x.update(sharding=NamedSharding(mesh, spec))

    if fun is case.ours and "contrastive" not in case.op:
        fun = partial(fun, logits_sharding=P(None, "x"))
    return temporaries(fun, case, list(map(split, case.inputs(None, sizes))))


def with_few_tokens(fun: Function, case: Case, sizes: Sizes) -> int:
    return plainly(fun, case, sizes._replace(tokens=sizes.tokens // _BATCH_ELEMENTS))


#: Each is `(fun, case, sizes) -> bytes`.
SETTINGS: dict[str, Callable[[Function, Case, Sizes], int]] = {
    "plainly": plainly,
    "`vmap` over 8": under_vmap,
    "`lax.map` over 8": under_map,
    "`dots_saveable`": with_saved_dots,
    "split over 2": on_two_devices,
    "an eighth of the tokens": with_few_tokens,
}


def ours_and_stock(case: Case, measure: Callable[[Function], int]) -> tuple[int, int]:
    """The bytes of ours, and those of the leanest stock form."""
    stock = filter(None, (case.stock, case.rivals.get(OTHER_STOCK)))
    return measure(case.ours), min(map(measure, stock))


def _row(case: Case, measures: Iterator[Callable[[Function], int]]) -> list[str]:
    pairs = ([size / 2**20 for size in ours_and_stock(case, measure)] for measure in measures)
    return [f"`{case.name}`", *(" / ".join(map(number, pair)) for pair in pairs)]


def _with_and_without_chunk(case: Case) -> list[str]:
    args, forms = case.inputs(None, SIZES["16M"]), (case.ours, case.stock, case.rivals[PLAIN])
    return [f"`{case.name}`", *(number(temporaries(fun, case, args) / 2**20) for fun in forms)]


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.memory", description=__doc__)
    parser.add_argument("--op", default="", metavar="REGEX", help="only the cases that match")
    pattern = parser.parse_args().op
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", 2)
    cases = [c for c in CHUNKED if re.search(pattern, c.name) and "masked" not in c.name]

    def settings(case: Case) -> list[str]:
        sizes = Sizes(65_536, 512, 0) if "contrastive" in case.op else Sizes(4096, 2048, 128_256)
        return _row(case, (partial(each, case=case, sizes=sizes) for each in SETTINGS.values()))

    def growth(case: Case) -> list[str]:
        grown = (Sizes(*np.multiply((a, 1, b), (4096, 256, 32_768)).tolist()) for a, b in _GROWTH)
        return _row(case, (partial(plainly, case=case, sizes=sizes) for sizes in grown))

    print(f"MiB of temporaries, jaxops / stock, in float32 on JAX {jax.__version__}\n")
    print("4096 tokens × 2048 × 128,256 classes, or 65,536 pairs × 512:\n")
    print(table(["", *SETTINGS], map(settings, cases)))
    print("Multiples of 4096 tokens or pairs, and of 32,768 classes, at 256 features:\n")
    print(table(["", *(f"{a}, {b}" for a, b in _GROWTH)], map(growth, cases)))
    print("Under `chunk`, by a hand-written loop, and plainly:\n")
    wide = (case for case in AGAINST_A_LOOP if re.search(pattern, case.name))
    print(table(["", "jaxops", "by hand", PLAIN], map(_with_and_without_chunk, wide)))


if __name__ == "__main__":
    main()
