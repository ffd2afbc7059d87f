"""Gives each device its own tokens and classes. No other part of the engine knows about meshes."""

import math
import operator
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.core import Tracer
from jax.sharding import AbstractMesh, Mesh, NamedSharding, PartitionSpec

from jaxops._src.core import arguments as check
from jaxops._src.core.arrays import is_static, masked
from jaxops._src.core.dtypes import is_key
from jaxops._src.core.selective import is_seen_differentiated
from jaxops._src.core.sharding import (
    AxisName,
    auto_partitioned,
    layout,
    on_automatic_axes,
    vary_together,
)
from jaxops._src.fused_losses.engine.loss import ChunkLoss
from jaxops._src.fused_losses.engine.operands import Operands, Params
from jaxops._src.jaxprs.control_flow import equations
from jaxops._src.numerics.guarded import safe_div

T = TypeVar("T")
U = TypeVar("U")
_Names = tuple[Hashable, ...]
LogitsSharding = NamedSharding | PartitionSpec | None


def _names(entry: object) -> _Names:
    return () if entry is None else tuple(entry) if isinstance(entry, tuple | list) else (entry,)


def _parts(mesh: Mesh | AbstractMesh, names: _Names) -> int:
    """Into how many parts these axes of the mesh split an axis of an array."""
    return math.prod(mesh.shape[name] for name in names)


class ClassAxis(NamedTuple):
    """The named axes along which devices hold equal, consecutive slices of the classes."""

    names: _Names = ()

    @classmethod
    def named(cls, op: str, vocab_axis_name: AxisName) -> "ClassAxis":
        """Checks the user's `vocab_axis_name`."""
        return cls(_names(check.named_axis(op, "vocab_axis_name", vocab_axis_name)))

    @property
    def size(self) -> int:
        """The number of slices."""
        return lax.axis_size(self.names) if self.names else 1

    @property
    def _index(self) -> Array:
        # In a backward pass, the name of a `vmap` is not known inside a tuple.
        return lax.axis_index(self.names[0] if len(self.names) == 1 else self.names)

    def classes(self, count: int) -> Array:
        """The classes of this device, if each device has `count` of them."""
        own = jnp.arange(count, dtype=jnp.int32)
        return own + self._index * count if self.names else own

    def sum(self, tree: T) -> T:
        """The sum over the devices."""
        return lax.psum(tree, self.names) if self.names else tree

    def merge(self, part: T, merge: Callable[[T, T], T]) -> T:
        """Merges the summaries of all devices."""
        if not self.names:
            return part
        # This is an `all_gather`, written as a `psum` in which each device fills its own row,
        # because every transform accepts that.
        count, own = self.size, self._index
        parts = self.sum(
            jax.tree.map(lambda x: jnp.zeros_like(x, shape=(count, *x.shape)).at[own].set(x), part)
        )
        first, others = (jax.tree.map(operator.itemgetter(i), parts) for i in (0, slice(1, None)))
        whole = lax.scan(lambda a, b: (merge(a, b), None), first, others, unroll=8)[0]
        return jax.tree.map(lambda x, own: vary_together([x, own])[0], whole, part)

    def balance(self, dhidden: Array, kernel: Array) -> Array:
        """Makes each device's term of `hidden`'s gradient safe to round, with the same sum.

        A component that all columns of the kernel have in common cancels only in the sum over the
        devices. Rounding each term before that sum would leave the rounding errors of this
        component behind. So the devices first add up their parts along its direction.
        """
        if not self.names:
            return dhidden

        def or_zero(x: Array) -> Array:
            return lax.stop_gradient(jnp.where(jnp.isfinite(x), x, 0))

        common = self.sum(or_zero(kernel.mean(1, dtype=dhidden.dtype)))[None]
        common = or_zero(safe_div(common, jnp.linalg.norm(common)))
        part = or_zero((dhidden * common).sum(1, keepdims=True))
        return dhidden + (self.on_first_device(self.sum(part)) - part) * common

    def on_first_device(self, tree: T) -> T:
        """The arrays on the first device, and zeros on the others.

        The cotangent of a replicated result means different things under `vmap` and in the modes of
        `shard_map`. So the rule returns its results on one device, a `psum` outside the rule shares
        them, and JAX transposes that `psum`.
        """
        if not self.names:
            return tree
        return jax.tree.map(lambda x: masked(x, self._index == 0, 0), tree)


class MeshSplit(NamedTuple):
    """The axes of a mesh that split the logits. Along its other axes, devices repeat the work."""

    mesh: Mesh | AbstractMesh
    tokens: tuple[_Names, ...]
    """The mesh axes that split each leading axis of `hidden`."""
    classes: _Names

    @property
    def token_names(self) -> _Names:
        """All mesh axes that split the tokens."""
        return sum(self.tokens, ())

    def rounded_up(self, names: _Names, length: int) -> int:
        """The length of an axis, once it is padded for these names to split it evenly."""
        return length + -length % _parts(self.mesh, names)


def resized(tree: T, lengths: dict[int, int]) -> T:
    """The arrays, with the ends of some axes cut off or filled with zeros."""

    def resize(x: Array) -> Array:
        wanted = {axis % x.ndim: length for axis, length in lengths.items()}
        changes = [(0, wanted.get(i, n) - n, 0) for i, n in enumerate(x.shape)]
        if all(change == 0 for _, change, _ in changes):
            return x
        if is_key(x):
            data = resize(jax.random.key_data(x))
            return jax.random.wrap_key_data(data, impl=jax.random.key_impl(x))
        mesh = jax.typeof(x).sharding.mesh
        splits = [
            entry if wanted.get(i, 0) % _parts(mesh, _names(entry)) == 0 else None
            for i, entry in enumerate(layout(x))
        ]
        return auto_partitioned(lambda x: lax.pad(x, jnp.zeros((), x.dtype), changes), [x], splits)

    return jax.tree.map(resize, tree)


def evenly_split(operands: Operands[Params], split: MeshSplit) -> Operands[Params]:
    """Pads the operands with masked tokens and unused classes until all shares are equal."""
    (rows, columns, params), tokens = operands, operands.rows.hidden.shape[:-1]
    lengths = dict(enumerate(map(split.rounded_up, split.tokens, tokens)))
    if rows.where is None and any(n != tokens[i] for i, n in lengths.items()):
        rows = rows._replace(where=jnp.ones(tokens, bool))
    if split.classes:  # two kernels of different widths would be split at different classes
        columns = resized(columns, {-1: split.rounded_up(split.classes, columns.width)})
    return Operands(resized(rows, lengths), columns, params)


def _mesh(op: str, arrays: Sequence[object], given: LogitsSharding) -> Mesh | AbstractMesh | None:
    # Concrete arrays are asked for their mesh too: a `jit` gets no devices from an array that it
    # closes over, unless a `shard_map` names them.
    placed = (x.sharding for x in arrays if isinstance(x, Array) and not isinstance(x, Tracer))
    meshes = [
        jax.sharding.get_abstract_mesh(),
        *(each.mesh for each in placed if isinstance(each, NamedSharding)),
        *(jax.typeof(x).sharding.mesh for x in arrays),
    ]
    seen = next((mesh for mesh in meshes if not mesh.empty), None)
    if not isinstance(given, NamedSharding):
        return seen
    if seen is not None and seen.shape_tuple != given.mesh.shape_tuple:
        raise ValueError(
            f"{op}: `logits_sharding` must be on the mesh of the call, {dict(seen.shape)}, got one "
            f"on {dict(given.mesh.shape)}"
        )
    return seen if seen is not None and seen.manual_axes else given.mesh


def _given_axes(
    op: str, given: object, mesh: Mesh | AbstractMesh | None, rank: int
) -> list[_Names]:
    spec = given.spec if isinstance(given, NamedSharding) else given
    if not isinstance(spec, PartitionSpec):
        raise TypeError(
            f"{op}: `logits_sharding` must be a PartitionSpec, a NamedSharding or None, got "
            f"{given!r:.60}"
        )
    axes = [_names(entry) for entry in spec]
    if len(axes) > rank:
        raise ValueError(
            f"{op}: `logits_sharding` must have at most the {rank} axes of the logits, got {spec}"
        )
    named = sum(axes, ())
    if named and mesh is None:
        raise ValueError(
            f"{op}: `logits_sharding` must be a NamedSharding where there is no mesh, from "
            f"`jax.set_mesh` or in the arguments, got {spec}"
        )
    free = [] if mesh is None or mesh.manual_axes else list(mesh.axis_names)
    if not set(named) <= set(free) or len(set(named)) < len(named):
        raise ValueError(
            f"{op}: `logits_sharding` must name axes of the mesh, each at most once and none under "
            f"a `shard_map`; these are {free}, got {spec}"
        )
    return axes + [()] * (rank - len(axes))


def _share_out(
    mesh: Mesh | AbstractMesh,
    wishes: Sequence[_Names],
    lengths: Sequence[int],
    *,
    pads: bool = True,
) -> list[_Names]:
    """Assigns mesh axes to array axes. One that several wish for goes where it pads the least."""
    taken: list[_Names] = [()] * len(wishes)

    def padding(name: Hashable, i: int) -> float:
        length, parts = lengths[i], _parts(mesh, (*taken[i], name))
        if name not in wishes[i] or mesh.shape[name] == 1 or (is_static(length) and length < parts):
            return math.inf
        if length % parts == 0:
            return 0
        return -length % parts / length if pads and is_static(length) else math.inf

    for name in dict.fromkeys(sum(wishes, ())):
        least, best = min((padding(name, i), i) for i in range(len(wishes)))
        if least < math.inf:
            taken[best] += (name,)
    return [tuple(sorted(names, key=wish.index)) for names, wish in zip(taken, wishes, strict=True)]


def _is_named_by_a_vmap(mesh: Mesh | AbstractMesh) -> bool:
    """Whether a `vmap` uses a mesh axis as its `spmd_axis_name`, even beyond a `jit`.

    The gradient of a `shard_map` tells: it sums a replicated argument's cotangent over all mesh
    axes but that one.
    """
    whole = PartitionSpec()
    same = jax.shard_map(lambda x: x, mesh=mesh, in_specs=whole, out_specs=whole, check_vma=False)
    sums = (x for x in equations(jax.make_jaxpr(jax.grad(same))(1.0)) if x.primitive.name == "psum")
    return not set(mesh.auto_axes) <= {name for eqn in sums for name in eqn.params["axes"]}


def _has_few_tokens(hidden: Array, kernel: Array) -> bool:
    """Whether gathering all tokens costs less than holding all of the kernel, and its gradient."""
    count, width = math.prod(hidden.shape[:-1]), kernel.shape[1]
    ratio = 16 if is_seen_differentiated(kernel) else 128
    return is_static(count, width) and ratio * count <= width


def find_split(
    op: str,
    loss: ChunkLoss[Params, Any],
    operands: Operands[Params],
    weights: object,
    given: LogitsSharding,
    axis: ClassAxis,
    *,
    mapped: bool,
) -> MeshSplit | None:
    """How the logits are split, or `None` if the call is to run as on one device.

    `logits_sharding` decides if it is given. Otherwise the types of `hidden` and `kernel` tell the
    explicit axes. The automatic axes are assumed to split the tokens, or the classes if those are
    far more. If `hidden` is `mapped` by a `vmap`, they most likely split its batch axis instead.
    """
    hidden, kernel = operands.rows.hidden, operands.columns.kernel
    mesh = _mesh(op, jax.tree.leaves((operands, weights)), given)
    if given is not None:
        *tokens, classes = _given_axes(op, given, mesh, hidden.ndim)
    elif mesh is not None:
        guessed = () if mapped or mesh.manual_axes else mesh.auto_axes
        guessed = () if guessed and _is_named_by_a_vmap(mesh) else guessed
        few = guessed and loss.needs_all is None and _has_few_tokens(hidden, kernel)
        tokens = [_names(entry) + (() if few else guessed) for entry in layout(hidden)[:-1]]
        classes = sum(map(_names, reversed(layout(kernel))), ()) + (guessed if few else ())
    if mesh is None:
        return None
    if mesh.manual_axes:  # JAX cannot differentiate a `shard_map` inside another
        return MeshSplit(mesh, (), ()) if mesh.explicit_axes else None

    # The classes cannot be split, so their mesh axes split the tokens further.
    if loss.needs_all == "classes":
        tokens, classes = [*tokens[:-1], *(names + classes for names in tokens[-1:])], ()
    used = _share_out(mesh, tokens, hidden.shape)
    # The tokens cannot be split, so their mesh axes split the classes.
    if loss.needs_all == "tokens":
        used, classes = [()] * len(used), sum(used, ()) + classes
    free = tuple(x for x in classes if x not in sum(used, ()))
    # Padding a slice of the vocabulary would shift the classes of the next.
    (classes,) = _share_out(mesh, [free], [operands.columns.width], pads=not axis.names)
    return (
        MeshSplit(mesh, tuple(used), classes)
        if any(used) or classes or mesh.explicit_axes
        else None
    )


def _spec(axes: Sequence[_Names]) -> PartitionSpec:
    return PartitionSpec(*(names or None for names in axes))


def _is_batch_axis_explicit(mesh: Mesh | AbstractMesh) -> bool:
    """Whether a `vmap` maps over an explicit axis, which a `shard_map` then leaves explicit."""
    left: list[Hashable] = []

    @jax.shard_map(mesh=mesh, in_specs=(), out_specs=None)
    def probe() -> None:
        left.extend(jax.sharding.get_abstract_mesh().explicit_axes)

    jax.eval_shape(probe)
    return bool(left)


def on_each_device(
    fun: Callable[[Operands[Params], ClassAxis], tuple[Array | None, U]],
    operands: Operands[Params],
    split: MeshSplit,
) -> tuple[Array | None, U]:
    """Runs `fun(operands, axis) -> (a sum, results for each token)` on every device."""
    mesh, tokens = split.mesh, split.token_names

    def unsplit(operands: Operands[Params]) -> tuple[Array | None, U]:
        return fun(operands, ClassAxis())

    def like_hidden(total: Array | None, results: U) -> tuple[Array | None, U]:
        sharding = NamedSharding(mesh, PartitionSpec(*layout(operands.rows.hidden)[:-1]))
        return total, jax.reshard(results, sharding) if mesh.explicit_axes else results

    whole = NamedSharding(mesh, PartitionSpec())
    if mesh.manual_axes:
        return unsplit(jax.reshard(operands, whole))
    if not (tokens or split.classes) or _is_batch_axis_explicit(mesh):
        with jax.sharding.use_abstract_mesh(mesh.abstract_mesh):
            return like_hidden(*on_automatic_axes(unsplit, whole, operands))

    def spec(x: Array, *axes: _Names) -> PartitionSpec:
        # The gradient of a `reduced` operand stays on the device that computed it.
        return _spec(axes).update(reduced=jax.typeof(x).sharding.spec.reduced & {*tokens})

    def explicit(entry: object) -> _Names:
        return tuple(name for name in _names(entry) if name in mesh.explicit_axes)

    def placed(x: Array, spec: PartitionSpec) -> Array:
        axes = list(map(explicit, spec.partitions))
        return jax.reshard(x, NamedSharding(mesh, _spec(axes).update(reduced=spec.reduced)))

    def local(operands: Operands[Params]) -> tuple[Array | None, U]:
        total, results = fun(operands, ClassAxis(split.classes))
        return (lax.psum(total, tokens) if tokens and total is not None else total), results

    specs = Operands(
        jax.tree.map(lambda x: spec(x, *split.tokens), operands.rows),
        jax.tree.map(lambda x: spec(x, *[()] * (x.ndim - 1), split.classes), operands.columns),
        jax.tree.map(spec, operands.params),
    )
    args = jax.tree.map(placed, operands, specs) if mesh.explicit_axes else operands
    out_specs = PartitionSpec(), _spec(split.tokens)
    return like_hidden(
        *jax.shard_map(local, mesh=mesh, in_specs=(specs,), out_specs=out_specs)(args)
    )
