"""The project's targets for speed and memory, and how a run meets them."""

import statistics
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial

from benchmarks.guarded import GUARDED
from benchmarks.models import GOALS
from benchmarks.results import Run

CORE = ("elementwise", "norm", "layer")
ACTIVATIONS = ("sigmoid", "log_sigmoid", "softsign", "elu", "selu", "silu")
LAYERS = ("layer_norm", "rms_norm", "batch_norm[NCHW]", "batch_norm[NHWC]")
MODEL_OPS = (
    *("gelu", "geglu", "tanh", "softplus", "mish", "log", "power", "xlogy", "log_cosh"),
    *("angle", "group_norm", "embed"),
)
MEAN, PER_TOKEN = "linear_cross_entropy[mean]", "linear_cross_entropy[per token]"


@dataclass(frozen=True)
class Outcome:
    what: str
    target: str
    #: The figure, or `None` if the run did not measure it.
    figure: float | None
    met: bool = False
    #: The cases that fall short, if the figure is the worst of several.
    short: Sequence[str] = ()


def _worst(
    what: str,
    bound: float,
    cases: Sequence[str],
    measure: Callable[[str], float | None],
    upper: bool = False,
) -> Outcome:
    """Every case must reach the bound, or stay under it."""
    found = {case: figure for case in cases if (figure := measure(case)) is not None}
    short = [case for case, x in found.items() if (x > bound if upper else x < bound)]
    figure = (max if upper else min)(found.values(), default=None)
    target = f"{'≤' if upper else '≥'} {bound:.3g}"
    return Outcome(what, target, figure, not short, short if len(cases) > 1 else ())


def _overall(
    what: str,
    bound: float,
    cases: Sequence[str],
    measure: Callable[[str], float | None],
    average: Callable[[list[float]], float] = statistics.geometric_mean,
) -> Outcome:
    found = [figure for case in cases if (figure := measure(case)) is not None]
    return _worst(what, bound, ["all"], lambda _: average(found) if found else None)


def outcomes(run: Run) -> Iterator[Outcome]:
    """Speeds are of the value with its VJP at the largest size, against the best stock form."""
    return (
        _on_an_accelerator(run)
        if run.target or run.record.get("backend", "cpu") != "cpu"
        else _on_the_cpu(run)
    )


def _of_guard(ratio: Callable[..., float | None]) -> Iterator[Outcome]:
    def temporaries(case: str) -> float | None:
        share = ratio(case, figure="temporary_bytes")
        return share and 1 / share

    yield _worst(
        "a stock transformer step under `guard`", 0.9, [case.name for case in GUARDED], ratio
    )
    yield _worst(
        "the same, temporaries over stock's",
        1.1,
        [case.name for case in GUARDED],
        temporaries,
        upper=True,
    )


def _on_an_accelerator(run: Run) -> Iterator[Outcome]:
    ops, half = run.cases(*CORE, "softmax"), partial(run.ratio, dtype="bfloat16")
    lenient = [case for case in LAYERS if case != "rms_norm" and run.target == "v5e"]

    def lines(case: str) -> float | None:
        share = run.ratio(case, "stock", "bfloat16", figure="lines")
        return share and 1 / share

    yield _worst("each op, bfloat16", 0.9, [case for case in ops if case not in lenient], half)
    yield _worst("layer and batch norm", 0.85, lenient, half)
    yield _overall("all ops, mean", 1, [] if run.target == "v5e" else ops, half)
    yield _worst("the value alone", 0.75, ops, partial(half, figure="forward"))
    chosen = ["swiglu", "rms_norm", "softmax_cross_entropy"]
    yield _worst("`swiglu`, `rms_norm` and `softmax_cross_entropy`", 0.95, chosen, half)
    yield _worst("lines of lowered code over stock's", 3, ops, lines, upper=True)
    if run.target == "v5e":
        for case, speed in ((MEAN, 0.68), (PER_TOKEN, 0.6)):
            yield _worst(f"`{case}`", speed, [case], half)
        return

    def traffic(case: str) -> float | None:
        share = half(case, figure="sent_bytes")
        return share and 1 / share

    for case, (speed, memory) in GOALS.items():
        yield _worst(f"`{case}`", speed, [case], half)
        leaner = partial(half, figure="temporary_bytes")
        yield _worst("the same, times less temporary memory", memory, [case], leaner)
    yield _worst("bytes sent on a mesh, over stock's", 1.25, list(GOALS), traffic, upper=True)
    yield from _of_guard(half)


def _on_the_cpu(run: Run) -> Iterator[Outcome]:
    core, chunked = run.cases(*CORE), run.cases("chunked")
    ops = [*core, *run.cases("softmax")]
    stock, half = run.ratio, partial(run.ratio, dtype="bfloat16")
    leaner = partial(run.ratio, figure="temporary_bytes")

    def against(entrant: str) -> Callable[[str], float | None]:
        return partial(run.ratio, entrant=entrant)

    def pytorch(case: str) -> float | None:
        both = [run.ratio(case, entrant) for entrant in ("PyTorch", "torch.compile")]
        return None if None in both else min(filter(None, both))

    def mebibytes(case: str) -> float | None:
        size = run.figures(case, "jaxops", "float32", run.size).get("temporary_bytes")
        return size and size / 2**20

    def share_ahead(ratios: list[float]) -> float:
        return statistics.fmean(ratio > 1 for ratio in ratios)

    yield _overall("elementwise ops, norms and layers against stock, mean", 1.25, core, stock)
    yield _overall("the same in bfloat16", 1.7, core, half)
    yield _worst("each op against stock, but for the chunked ones", 0.9, ops, stock)
    yield _worst("the same in bfloat16", 0.9, ops, half)
    alone = 0.6 if run.record["versions"]["jax"].startswith("0.10.") else 0.75
    forward = partial(run.ratio, figure="forward")
    yield replace(
        _worst("the forward pass alone", alone, ops, forward), target="≥ 0.75; 0.6 on 0.10"
    )
    entropies = [case for case in ops if case.startswith("softmax_cross_entropy")]
    yield _worst("cross entropy on any class axis", 0.8, entropies, stock)
    modern = [case for case in ops if case.partition("[")[0] in MODEL_OPS]
    yield _worst("GELU, group norm, the embedding and their relatives", 0.9, modern, stock)
    yield _worst("activations and log loss, bfloat16", 1.4, [*ACTIVATIONS, "binary_log_loss"], half)
    yield _overall("against the faster form of PyTorch, mean", 1, ops, pytorch)
    yield _overall("share of ops ahead of that form", 0.8, ops, pytorch, share_ahead)
    yield _worst("each op against DyNet", 1, ops, against("DyNet"))
    streaming = run.cases("elementwise", "norm")
    yield _worst(
        "share of the roofline, elementwise ops and norms", 0.7, streaming, against("roofline")
    )
    yield _worst("layer, RMS and batch norm against Flax", 1.5, LAYERS, stock)
    yield _worst("`rms_norm` against Flax", 1.4, LAYERS[1:2], stock)
    yield _worst("`layer_norm` against Flax", 1.5, LAYERS[:1], stock)
    yield _worst("`batch_norm` against Flax, both layouts", 1.15, LAYERS[2:], stock)
    yield _worst("`batch_norm_inference`, bfloat16", 3, ["batch_norm_inference"], half)
    yield _worst("`swiglu`, bfloat16", 1.4, ["swiglu"], half)
    yield _worst("`softmax_cross_entropy`, bfloat16", 1.15, ["softmax_cross_entropy"], half)
    yield _worst("Euclidean `cdist` against the Gram form", 0.6, ["cdist[euclidean]"], stock)
    yield _worst("the same with 1% duplicates", 0.4, ["cdist[euclidean, 1% duplicates]"], stock)
    metrics = [case for case in chunked if case.startswith("cdist")]
    yield _worst("`cdist`, MiB of temporaries", 24, metrics, mebibytes, upper=True)
    for case, speed, memory in ((MEAN, 1.1, 7), (PER_TOKEN, 0.8, 12)):
        yield _worst(f"`{case}` against stock", speed, [case], stock)
        yield _worst("the same, times less temporary memory", memory, [case], leaner)
    for case, speed in ((MEAN, 2), (PER_TOKEN, 1.6)):
        yield _worst(f"`{case}`, 60% masked", speed, [f"{case[:-1]}, 60% masked]"], stock)
    others = [case for case in chunked if not case.startswith(("cdist", "linear_cross_entropy"))]
    yield _worst("the other chunked losses against their plain forms", 0.7, others, stock)
    yield _worst("the same, times less temporary memory", 5, others, leaner)
    for entrant in ("lax.map", "tokamax", "PyTorch"):
        yield _worst(
            f"`linear_cross_entropy` against {entrant}", 1, [MEAN, PER_TOKEN], against(entrant)
        )
    yield _worst("convolutional step against stock", 1, ["convolutional net"], stock)
    yield _worst("transformer step against stock", 1.1, ["transformer"], stock)
    yield _worst("the same, times less temporary memory", 3, ["transformer"], leaner)
    yield from _of_guard(stock)
    compiling = partial(run.overhead, kind="compile")
    yield _worst("compile time over stock's", 2, ops, partial(compiling, over="stock"), upper=True)
    yield _worst("compile time of the chunked ops, seconds", 2, chunked, compiling, upper=True)
    eager = partial(run.overhead, kind="eager", over="jax.nn.sigmoid")
    unary = ["sqrt", "safe_sqrt", *ACTIVATIONS]
    yield _worst("eager unary call over `jax.nn.sigmoid`'s", 3, unary, eager, upper=True)
