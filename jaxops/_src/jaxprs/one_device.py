"""Runs a jaxpr on the CPU, whatever devices or mesh it was traced for. TPUs have no float64."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.core import ShapedArray
from jax.extend.core import JaxprEqn, Primitive

from jaxops._src.core.dtypes import is_inexact, is_key
from jaxops._src.jaxprs.control_flow import rebuild, subprograms
from jaxops._src.jaxprs.primitives import EXPORTED, PLACING
from jaxops._src.jaxprs.rewriting import AnyJaxpr, Atom, FlatFunction, array_type, evaluate, rewrite

_NO_MESH = jax.sharding.AbstractMesh((), ())

#: `(eqn, operands) -> results`.
EquationRule = Callable[[JaxprEqn, list[Any]], list[Any]]


def _cpu() -> Any:
    try:
        return jax.local_devices(backend="cpu")[0]
    except RuntimeError as error:
        if (device := jax.local_devices()[0]).platform == "gpu":  # a GPU has float64 too
            return device
        raise RuntimeError(
            "jaxops checks derivatives in float64 on the CPU: add `cpu` to `JAX_PLATFORMS`"
        ) from error


@contextlib.contextmanager
def cpu_with_float64() -> Iterator[None]:
    """Makes the CPU the default device, without a mesh. Pass arrays in through `on_host`."""
    with jax.set_mesh(None), jax.default_device(_cpu()), jax.enable_x64(True):
        yield


def on_host(x: Any) -> Any:
    """An array that is tied to no device or mesh. A tracer or a Python number stays as it is."""
    if isinstance(x, jax.core.Tracer) or not isinstance(x, jax.Array | np.ndarray):
        return x
    if not is_key(x):
        return np.asarray(x)
    with jax.sharding.use_abstract_mesh(_NO_MESH), jax.ensure_compile_time_eval():
        data: Any = np.asarray(jax.random.key_data(x))
        return jax.random.wrap_key_data(data, impl=jax.random.key_impl(x))


class _WithoutMesh(NamedTuple):
    """The context of an equation, without its mesh."""

    context: Any

    @property
    @contextlib.contextmanager
    def manager(self) -> Iterator[None]:
        with self.context.manager, jax.sharding.use_abstract_mesh(_NO_MESH):
            yield


def _manual_axes(spec: Any, ndim: int, sizes: dict[Any, int]) -> list[list[Any]]:
    """For each axis of an array, the manual mesh axes that split it."""
    entries = [*spec.partitions, *[None] * ndim][:ndim]
    return [[x for x in jax.tree.leaves(entry) if x in sizes] for entry in entries]


def _order(axes: list[list[Any]], sizes: dict[Any, int]) -> list[int]:
    """Where the mesh axes and then a shard's axes stand, in an array that is reshaped to both."""
    labels = [label for i, names in enumerate(axes) for label in (*names, i)]
    return [labels.index(x) for x in (*sizes, *range(len(axes))) if x in labels]


def _shards(x: Any, spec: Any, shard: ShapedArray, sizes: dict[Any, int]) -> Any:
    """Each device's share of `x`, with a leading axis for each mesh axis."""
    axes = _manual_axes(spec, shard.ndim, sizes)
    pairs = zip(axes, shard.shape, strict=True)
    x = jnp.reshape(x, [n for names, size in pairs for n in (*map(sizes.get, names), size)])
    used = [sizes[name] if any(name in names for names in axes) else 1 for name in sizes]
    x = x.transpose(_order(axes, sizes)).reshape(*used, *shard.shape)
    x = jnp.broadcast_to(x, (*sizes.values(), *shard.shape))
    for k, name in enumerate(sizes):
        if name in spec.unreduced:  # the first device holds the whole sum
            x = x * (lax.broadcasted_iota(np.int32, x.shape, k) == 0)
    return x


def _joined(y: Any, spec: Any, whole: ShapedArray, sizes: dict[Any, int]) -> Any:
    """The inverse of `_shards`."""
    axes = _manual_axes(spec, whole.ndim, sizes)
    for k, name in reversed(list(enumerate(sizes))):
        if not any(name in names for names in axes):
            y = y.sum(k) if name in spec.unreduced else lax.index_in_dim(y, 0, k, keepdims=False)
    return y.transpose(np.argsort(_order(axes, sizes))).reshape(whole.shape)


def _shard_map(
    eqn: JaxprEqn, body: Callable[[list[Any]], list[Any]], operands: list[Any]
) -> list[Any]:
    """A `vmap` over each manual axis stands in for the devices, and serves the collectives."""
    params = eqn.params
    sizes = {k: n for k, n in params["mesh"].shape.items() if k in params["newly_manual_axes"]}
    for name in reversed(sizes):
        body = jax.vmap(body, axis_name=name, axis_size=sizes[name])
    inputs = zip(operands, params["in_specs"], params["jaxpr"].invars, strict=True)
    results = body([_shards(x, spec, v.aval, sizes) for x, spec, v in inputs])
    outputs = zip(results, params["out_specs"], eqn.outvars, strict=True)
    return [_joined(y, spec, array_type(v), sizes) for y, spec, v in outputs]


def _psum(x: Any, *, axes: Any, **_: Any) -> Any:
    return lax.psum(x, axes)


def _all_gather(x: Any, *, axis_name: Any, all_gather_dimension: int, tiled: bool, **_: Any) -> Any:
    return lax.all_gather(x, axis_name, axis=all_gather_dimension, tiled=tiled)


def _scatter(x: Any, *, axis_name: Any, scatter_dimension: int, tiled: bool, **_: Any) -> Any:
    return lax.psum_scatter(x, axis_name, scatter_dimension=scatter_dimension, tiled=tiled)


def _ppermute(x: Any, *, axis_name: Any, perm: Any, **_: Any) -> Any:
    """A `ppermute` under `vmap`. A device that receives nothing gets zeros."""
    every = lax.all_gather(x, axis_name)
    sources, targets = np.array(perm, np.int32).reshape(-1, 2).T
    return jnp.zeros_like(every).at[targets].set(every[sources])[lax.axis_index(axis_name)]


#: Replacements for the collectives that `vmap` has no rule for.
COLLECTIVES: dict[str, Callable[..., Any]] = {
    "all_gather_invariant": _all_gather,
    "all_gather_reduced": _all_gather,
    "ppermute": _ppermute,
    "psum_invariant": _psum,
    "unreduced_psum": _psum,
    "unreduced_reduce_scatter": _scatter,
}


@functools.lru_cache(256)
def _compiles(primitive: Primitive, params: tuple[Any, ...], types: tuple[Any, ...]) -> bool:
    bound = partial(primitive.bind, **primitive.get_bind_params(dict(params)))
    try:
        jax.jit(bound).lower(*types).compile()
    except (NotImplementedError, RuntimeError, ValueError):
        return False
    return True


def _plain_types(variables: Sequence[Atom]) -> tuple[Any, ...]:
    return tuple(jax.ShapeDtypeStruct(x.shape, x.dtype) for x in map(array_type, variables))


def _is_kernel(eqn: JaxprEqn) -> bool:
    """Whether the equation computes floats, and only an accelerator can."""
    if eqn.primitive.name in EXPORTED or eqn.effects:
        return False
    return any(is_inexact(v.aval) for v in eqn.outvars) and not _compiles(
        eqn.primitive, tuple(eqn.params.items()), _plain_types(eqn.invars)
    )


def _on_the_accelerator(eqn: JaxprEqn, operands: list[Any]) -> list[Any]:
    def run(*arrays: Any) -> list[Any]:
        with jax.default_device(jax.local_devices()[0]):
            return list(map(np.asarray, evaluate(eqn, *map(np.asarray, arrays))))

    types = list(_plain_types(eqn.outvars))
    return list(jax.pure_callback(run, types, *operands, vmap_method="sequential"))


def step(eqn: JaxprEqn, operands: list[Any], run: FlatFunction | None = None) -> list[Any]:
    """The results of an equation, without its custom rule. `run` evaluates its inner jaxprs."""
    name, subs, run = eqn.primitive.name, subprograms(eqn), run or results
    params = {k: None if isinstance(x, jax.NamedSharding) else x for k, x in eqn.params.items()}
    context: Any = _WithoutMesh(eqn.ctx)  # JAX does not export the class that this stands in for
    eqn = eqn.replace(params=params, ctx=context)
    with eqn.ctx.manager:
        if name in PLACING:
            return operands
        if name in COLLECTIVES:
            return [COLLECTIVES[name](x, **params) for x in operands]
        if name == "shard_map":
            return _shard_map(eqn, partial(run, subs[0].jaxpr), operands)
        if name in ("cond", "scan", "while"):
            return rebuild(eqn, lambda sub, _, args: run(sub.jaxpr, args), operands)
        if subs:
            return run(subs[0].jaxpr, [operands[i] for i in subs[0].operands])
        return _on_the_accelerator(eqn, operands) if _is_kernel(eqn) else evaluate(eqn, *operands)


def results(
    jaxpr: AnyJaxpr,
    args: Sequence[Any],
    rule: EquationRule = step,
    constant: Callable[[Any], Any] = on_host,
) -> list[Any]:
    """The results of a jaxpr, as from `rewrite`, except that the rule runs without a mesh."""

    def without_mesh(eqn: JaxprEqn, operands: list[Any]) -> list[Any]:
        with jax.sharding.use_abstract_mesh(_NO_MESH):
            return rule(eqn, operands)

    return rewrite(jaxpr, without_mesh, args, constant)


def compiled(fun: Callable[..., Any]) -> Callable[..., Any]:
    """`jax.jit(fun)` with float64, for NumPy arguments whose types are the same in each call.

    It is traced under the caller's mesh, which it may need, and gives NumPy arrays.
    """
    traces: list[Any] = []

    def call(*args: Any) -> Any:
        if not traces:
            with jax.enable_x64(True):
                jaxpr, shapes = jax.make_jaxpr(fun, return_shape=True)(*args)
            traces.extend([jax.jit(partial(results, jaxpr)), jax.tree.structure(shapes)])
        run, structure = traces
        with cpu_with_float64():
            return jax.tree.unflatten(structure, map(np.asarray, run(jax.tree.leaves(args))))

    return call
