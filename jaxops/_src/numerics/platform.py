"""Workarounds for one compiler. Most are for XLA:CPU, and other platforms get the plain formula.

The choice is made when a program is lowered, so one that is exported for an accelerator holds no
tuning for the CPU. `docs/adding-an-op.md` describes the habits that this works around.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.extend.core import JaxprEqn

from jaxops._src.core.arrays import Axes
from jaxops._src.core.batching import max_over_batch
from jaxops._src.core.dtypes import is_float
from jaxops._src.core.marks import Shortcut, marked
from jaxops._src.core.sharding import vary_together
from jaxops._src.jaxprs.control_flow import equations
from jaxops._src.jaxprs.rewriting import evaluate, rewrite
from jaxops._src.numerics.guarded import finite
from jaxops._src.numerics.polynomials import polynomial

T = TypeVar("T")
U = TypeVar("U")
_Unary = Callable[[Array], Array]


def _choose(*args: Any, cpu: Callable[..., Any], plain: Callable[..., Any]) -> Any:
    return lax.platform_dependent(*args, cpu=cpu, default=plain)


def _same(x: T) -> T:
    return x


@partial(jax.jit, inline=True)
def reread(operands: T, after: Array | None = None) -> T:
    """The same arrays, as the input of a separate pass over memory.

    When two passes start with the same steps (a cast, a subtraction of the mean), XLA:CPU
    merges those steps and writes their result to a temporary array, which costs more than
    doing them twice. A barrier keeps the passes apart. Barriers on the same arrays merge too;
    `after`, a result of the pass before, tells them apart.
    """
    structure: Any  # jaxlib's PyTreeDef has no annotations
    arrays, structure = jax.tree.flatten((operands, after))
    # A barrier makes its arrays vary together under `shard_map`, so `plain` must too.
    arrays = _choose(vary_together(arrays), cpu=lax.optimization_barrier, plain=_same)
    return structure.unflatten(arrays)[0]


@partial(jax.jit, inline=True)
def seal(x: Array) -> Array:
    """The same array, excluded from the fusion of a neighbouring sum.

    A reduction on XLA:CPU absorbs the arithmetic around it, and has every value that this
    arithmetic shares written to memory. It stops at a rounding, even at one to the precision that
    `x` already has.
    """
    limits = jnp.finfo(x.dtype)
    rounded = partial(lax.reduce_precision, exponent_bits=limits.nexp, mantissa_bits=limits.nmant)
    return _choose(x, cpu=rounded, plain=_same)


def shortcut(applies: Array, known: T, compute: Callable[[], T], plain: Callable[[], T]) -> T:
    """`plain()`. The CPU branches to `known` or `compute()`; a GPU would wait for the host."""
    applies = marked(Shortcut(False), applies)
    return _choose(cpu=lambda: lax.cond(applies, lambda: known, compute), plain=plain)


def fewest_passes(cpu: Callable[[], T], plain: Callable[[], T]) -> T:
    """One of two formulas for a result: with the fewest sums, or with the fewest rounds of them.

    On XLA:CPU each sum is a pass over memory. Accelerators take sums that do not depend on each
    other in one pass.
    """
    return _choose(cpu=cpu, plain=plain)


def if_fused(broadcast: Callable[[], T], loop: Callable[[], T]) -> T:
    """One of two ways to sum. XLA:GPU sums a huge broadcast without storing it; the others loop."""
    return lax.platform_dependent(cpu=loop, tpu=loop, default=broadcast)


def tuned(fun: Callable[[U], T], cpu: U, plain: U) -> T:
    """`fun` of the CPU's settings, or of everyone else's."""
    return fun(plain) if cpu == plain else _choose(cpu=partial(fun, cpu), plain=partial(fun, plain))


def waiting_for(earlier: object, index: Array) -> Array:
    """The same index, which the compiler cannot know before the earlier arrays are there.

    XLA:CPU would start all the steps of an unrolled loop at once, and hold their temporaries
    together. It removes barriers before it schedules.
    """
    for x in jax.tree.leaves(lax.stop_gradient(earlier)):
        if x.size and is_float(x):
            entry = x[(0,) * x.ndim]
            index += max_over_batch(jnp.isnan(entry) & jnp.isinf(entry)).astype(index.dtype)
    return lax.optimization_barrier(index)  # or a write would read its own array, and copy it


def in_a_branch(step: Callable[[T], T], carry: T, index: Array | int) -> T:
    """`step(carry)`, of which no part fuses with another step or leaves the loop.

    The branch is always taken: the index is not negative, but the compiler must not know that.
    """
    return lax.cond(index >= 0, step, _same, carry)


def largest(x: Array, axes: Axes) -> Array:
    """The maximum of data that was upcast; -inf for an empty slice."""

    def of(halved: bool) -> Array:
        found = (0.5 * x if halved else x).max(axes, keepdims=True, initial=-jnp.inf)
        return 2 * found if halved else found

    # Unless halved, XLA:TPU takes the maximum before the cast, which is slower. XLA:CPU would
    # write out an array of halves.
    return tuned(of, cpu=False, plain=True)


def rounded_as(parameter: Array, gradient: Array) -> Array:
    """A vector's gradient, rounded as its cast will round it.

    XLA:TPU would give a sum between two casts a pass of its own.
    """
    is_vector = sum(size != 1 for size in parameter.shape) == 1
    is_rounded = is_vector and parameter.dtype == jnp.bfloat16
    return lax.reduce_precision(gradient, 8, 7) if is_rounded else gradient


def apart_from_rows(statistic: Array) -> Array:
    """A statistic, with inf read as the largest number.

    The clamp keeps XLA:GPU from fusing a norm by rows, which would write `g·z` out for the columns.
    """
    return finite(statistic)


def for_another_pass(arrays: T, earlier: Array) -> T:
    """The same arrays, which an accelerator's compiler cannot tell from those of an earlier pass.

    XLA:GPU writes out what two passes share. Repeating it is faster if that is a long formula, or
    if it lets each pass do all its sums over a row in one kernel.
    """
    never = jnp.isnan(earlier) & jnp.isinf(earlier)
    arrays = jax.tree.map(lambda x: vary_together([x, never])[0], arrays)

    def hidden(x: Array) -> Array:
        return jnp.where(never, jnp.zeros_like(x), x)

    def plainly(x: Array) -> Array:
        return jnp.where(jnp.zeros_like(never), jnp.zeros_like(x), x)

    return tuned(lambda fun: jax.tree.map(fun, arrays), cpu=plainly, plain=hidden)


def is_zero_or_one(p: Array) -> Array:
    """Whether `p` is 0 or 1, tested unlike in a backward rule: XLA:TPU stores a test they share."""
    return p * (1 - p) == 0


def unshared(zero: Array) -> Array:
    """A zero to fill an array with. XLA:GPU would share a plain one, and write it out twice."""
    return -zero


def rounded_and_summed(stored: Array, summed: list[Array]) -> tuple[Array, list[Array]]:
    """A matrix in bfloat16, and the sums of the rows of others, in one pass on a GPU.

    XLA:GPU writes an array and its sums from one kernel only if the sums are short.
    """
    rows, width = stored.shape
    blocks = (rows, width // math.gcd(width, 128), math.gcd(width, 128))
    rounded = lax.optimization_barrier(stored.reshape(blocks).astype(jnp.bfloat16))
    sums = lax.optimization_barrier([x.reshape(blocks).sum(2) for x in summed])
    return rounded.reshape(rows, width), [x.sum(1, keepdims=True) for x in sums]


def repaired_if(fails: Array, found: T, repair: Callable[[], T]) -> T:
    """`found`, or `repair()` if it fails. With the branches the other way, XLA:GPU copies it."""
    return lax.cond(~fails, lambda: found, repair)


def with_fenced_cumsums(fun: Callable[..., T]) -> Callable[..., T]:
    """`fun`, with a barrier after each `cumsum` outside its loops and custom rules.

    The transpose of `cumsum(x, 1)[:, i]` pads one column and sums over windows of the result. The
    XLA of JAX 0.10 and 0.11 merges the two steps, and then loses the padding.
    """

    def rule(eqn: JaxprEqn, operands: list[Array]) -> Sequence[Array]:
        inner = equations(eqn.params["jaxpr"]) if eqn.primitive.name == "jit" else ()
        if any(each.primitive.name == "cumsum" for each in inner):
            return rewrite(eqn.params["jaxpr"], rule, operands)
        results = evaluate(eqn, *operands)
        return lax.optimization_barrier(results) if eqn.primitive.name == "cumsum" else results

    def fenced(*args: Any) -> T:
        jaxpr, shapes = jax.make_jaxpr(fun, return_shape=True)(*args)
        results = rewrite(jaxpr, rule, jax.tree.leaves(args))
        return jax.tree.unflatten(jax.tree.structure(shapes), results)

    return fenced if jax.__version_info__ < (0, 12, 1) else fun


# The functions below are spelled out in arithmetic, for float32. On their small domains that is
# cheaper than XLA's own. And XLA:CPU repeats arithmetic in each pass, where it would write an
# `exp` that a value shares with its gradient to memory.

_LOG2_HIGH = 355 / 512  # few enough bits that its multiples are exact
_LOG2_LOW = math.log(2) - _LOG2_HIGH
# (exp(r) - 1 - r) / r², interpolated at the Chebyshev points of |r| <= log(2) / 2.
_SERIES = (0.00139262508, 0.00836323288, 0.0416665542, 0.166665767, 0.5)


def _spelled_out(cpu: _Unary, plain: _Unary, derivative: _Unary) -> _Unary:
    @jax.custom_jvp
    @partial(jax.jit, inline=True)
    def fun(x: Array) -> Array:
        return _choose(x, cpu=cpu, plain=plain) if x.dtype == jnp.float32 else plain(x)

    fun.defjvps(lambda dx, _, x: dx * derivative(x))
    return fun


def _split(x: Array, lift: int = 0) -> tuple[Array, Array]:
    """`2**lift * exp(x)` as `power * (1 + rest)`. The power of two is 0 where it underflows."""
    lowest = -(127 + lift) * math.log(2)
    x = lax.select(x < lowest, jnp.full_like(x, lowest), x)
    n = lax.round(x * (1 / math.log(2)), lax.RoundingMethod.TO_NEAREST_EVEN)
    r = (x - n * _LOG2_HIGH) - n * _LOG2_LOW
    # Adding 2²³ leaves the biased exponent in the low bits of the float.
    bits = lax.bitcast_convert_type(n + (2.0**23 + 127 + lift), jnp.int32)
    return lax.bitcast_convert_type(bits << 23, jnp.float32), r + r * r * polynomial(_SERIES, r)


def _exp(x: Array, lift: int = 0) -> Array:
    power, rest = _split(x, lift)
    return power * rest + power


def _plain_lifted_exp(x: Array) -> Array:
    low = x < -64  # where adding 8 is exact
    return jnp.exp(jnp.where(low, x + 8, x)) * jnp.where(low, 256 * math.exp(-8), 256)


def _expm1(x: Array) -> Array:
    power, rest = _split(x)
    return power * rest + (power - 1)


def _log1p(x: Array) -> Array:
    # The series of 2·atanh(s) reaches float32 precision for s <= 1/3 in eight terms.
    s = x / (2 + x)
    series = polynomial([1 / n for n in range(15, 1, -2)], s * s)
    return 2 * (s + s * (s * s * series))


def _log1m(x: Array) -> Array:
    # The log of the rounded difference, plus what was rounded off.
    rest = 1 - x
    return jnp.log(rest) + jnp.where(jnp.abs(x) < 1, (1 - rest) - x, 0)


#: `exp(x)` for `x <= 0`.
exp_nonpositive: _Unary = _spelled_out(_exp, jnp.exp, lambda x: exp_nonpositive(x))
#: `256·exp(x)` for `x <= 0`, which underflows later: CPU and TPU have no subnormal numbers.
lifted_exp: _Unary = _spelled_out(partial(_exp, lift=8), _plain_lifted_exp, lambda x: lifted_exp(x))
#: `exp(x) - 1` for `x <= 0`.
expm1_nonpositive = _spelled_out(_expm1, jnp.expm1, exp_nonpositive)
#: `log(1 + x)` for `0 <= x <= 1`.
log1p = _spelled_out(_log1p, jnp.log1p, lambda x: 1 / (1 + x))
#: `log(1 - x)`.
log1m = _spelled_out(_log1m, lambda x: jnp.log1p(-x), lambda x: 1 / (x - 1))
