"""The table of ops that drives the contract's tests and the benchmark. A new op is a new row."""

import functools
import zlib
from collections.abc import Callable
from dataclasses import dataclass, field, replace

import jax
import jax.numpy as jnp
import numpy as np
import optax

import jaxops

#: The batch, features, other points, very few features, and the vocabulary.
SIZES = {"b": 8, "f": 6, "m": 3, "n": 2, "v": 10}
DOMAINS = {
    "real": lambda rng, shape: rng.standard_normal(shape) * 1.5,
    "positive": lambda rng, shape: rng.uniform(0.5, 2, shape),
    "negative": lambda rng, shape: rng.uniform(-2, -0.5, shape),
    "unit": lambda rng, shape: rng.uniform(0.1, 0.9, shape),
    "around_one": lambda rng, shape: rng.uniform(0.5, 1.5, shape),
    "count": lambda rng, shape: rng.uniform(2.5, 3.8, shape),
}


@dataclass(frozen=True, eq=False)
class Op:
    name: str
    #: The real arguments, data first, as "axes" or "axes domain"; axes are letters of SIZES.
    args: dict[str, str]
    #: The same function from stock JAX, which the tests run in float64.
    reference: Callable
    #: The axes of the result.
    out: str = "bf"
    #: The axes of `where=`. The tests mask along the last of them.
    mask: str | None = None
    #: The result of a masked entry or of an empty selection.
    fill: float = 0.0
    #: Whether the result is float32 at least.
    wide: bool = False
    #: Whether a zero cotangent cancels a derivative that is not finite.
    guarded: bool = True
    #: Whether the op has a backward rule, or only composes JAX's.
    has_rule: bool = True
    #: The largest input for which the op promises no NaN.
    largest: float = 3e38
    #: Whether the op takes class indices, one for each example.
    labels: bool = False
    options: dict = field(default_factory=dict)
    #: Calls the op, if keywords will not do or the result is not one array.
    call: Callable | None = None
    variant: str = ""
    #: Whether the benchmark races this variant.
    raced: bool = True
    #: The arguments that get no gradient.
    frozen: tuple[str, ...] = ()
    #: Whether the arguments are symmetric matrices.
    symmetric: bool = False

    @property
    def id(self):
        return f"{self.name}-{self.variant}" if self.variant else self.name

    @property
    def leads(self):
        """Whether this row takes the checks of its frame for all the rows that share it."""
        return self.id in FRAMES.values()

    @property
    def elementwise(self):
        return self.out == "bf" and self.guarded and self.name not in ("normalize", "embed")

    @property
    def chunked(self):
        return "chunk_size" in self.options

    @property
    def follows(self):
        """Whether the row adds only mathematics to a frame, which handles its shapes and meshes."""
        return (self.elementwise or self.chunked) and not self.leads

    @property
    def has_loops(self):
        """Such a row takes ten times as long to compile as an elementwise one."""
        return self.chunked or self.name == "cdist"

    @property
    def is_a_costly_variant(self):
        """Whether it has loops, and differs from another row of its op only in its options."""
        rows = sorted((op for op in OPS if op.name == self.name), key=lambda op: not op.leads)
        return self.has_loops and not self.leads and self.id != rows[0].id

    @functools.cached_property
    def step(self):
        """`(args, g=1) -> (y, gradients)`, jitted once for all tests. See `with_gradients`."""
        return with_gradients(self, self.out)

    @functools.cached_property
    def stock_step(self):
        return with_gradients(self.stock, self.out)

    @functools.cached_property
    def expected(self):
        """The reference's value and gradients on `inputs()` under `cotangent`, in float64."""
        with jax.enable_x64(True):
            return jax.tree.map(np.asarray, self.stock_step(self.inputs(np.float64)))

    @property
    def data(self):
        return next(iter(self.args))

    def axes(self, name):
        return self.args[name].partition(" ")[0]

    def domain(self, name):
        return self.args[name].partition(" ")[2] or "real"

    def inputs(self, dtype=np.float32, seed=0, **sizes):
        """Seeded arguments. They are multiples of 1/64, so every float dtype holds them."""
        rng = np.random.default_rng([zlib.crc32(self.name.encode()), seed])
        found = {}
        for i, name in enumerate(self.args):
            x = draw(rng, shape(self.axes(name), **sizes), self.domain(name), first=i == 0)
            found[name] = (np.triu(x) + np.triu(x, 1).mT if self.symmetric else x).astype(dtype)
        return found

    def _with_labels(self, args):
        if not self.labels or "labels" in args:
            return args
        data = args[self.data]
        rows = len(data) if isinstance(data, list) else data.shape[0]
        return {**args, "labels": jnp.arange(rows) * 3 % 4}

    def __call__(self, args, **options):
        call = self.call or getattr(jaxops, self.name)
        return call(**self._with_labels(args), **{**self.options, **options})

    def stock(self, args):
        return self.reference(**self._with_labels(args))


def draw(rng, shape, domain="real", *, first=True):
    """Odd multiples of 1/64 for an op's first argument, and even ones else: none is on a kink."""
    steps = np.floor(np.clip(DOMAINS[domain](rng, shape), -3.9, 3.9) * 16) * 4 + (1 if first else 2)
    return np.asarray(steps / 64)


def cotangent(y):
    """Fixed, uneven weights that every float dtype holds exactly, none of them zero."""
    steps = jnp.arange(y.size).reshape(y.shape) * 7 % 11
    return jnp.zeros_like(y) + ((steps.astype(jnp.float32) - 4.5) / 4).astype(y.dtype)


def with_gradients(fun, out):
    """One program for the value and gradients, under `cotangent` times the weights `g`."""

    @jax.jit
    def both(args, g):
        y, vjp = jax.vjp(fun, args)
        return y, *vjp(cotangent(y) * g.astype(y.dtype))

    def step(args, g=1):
        return both(args, np.broadcast_to(np.float32(g), shape(out)))

    return step


def shape(axes, **sizes):
    return tuple({**SIZES, **sizes}[axis] for axis in axes)


def _bce(logits, targets, pos_weight):
    softplus = jax.nn.softplus
    return pos_weight * targets * softplus(-logits) + (1 - targets) * softplus(logits)


def _squared_error(logits, targets):
    return (targets - jax.nn.sigmoid(logits)) ** 2 / 2


def _standardise(x, axis, epsilon):
    return (x - x.mean(axis, keepdims=True)) / jnp.sqrt(x.var(axis, keepdims=True) + epsilon)


def _group_norm(x, scale, bias, epsilon):
    split = x.reshape(len(x), 2, x.shape[1] // 2)
    return _standardise(split, -1, epsilon).reshape(x.shape) * scale + bias


def _exact_gelu(x):
    return jax.nn.gelu(x, approximate=False)


def _twice_each(table):
    return jnp.arange(len(table) if isinstance(table, list) else table.shape[0]) // 2


def _unit(x):
    return x / jnp.linalg.norm(x, axis=-1, keepdims=True)


def matern(r):
    return (1 + r + r * r / 3) * jnp.exp(-r)


def through_eigh(fun, a):
    values, vectors = jnp.linalg.eigh(a)
    return vectors * fun(values)[..., None, :] @ vectors.mT


def _matrix_arctan(a):
    """The tests move single entries, so this makes arrays of floats symmetric again."""
    plain = isinstance(a, jax.Array) or type(a) is np.ndarray
    if plain and jnp.issubdtype(a.dtype, jnp.floating):
        a = a / 2 + a.mT / 2
    return jaxops.matrix_function(jnp.arctan, a)


def through_svd(a, proper=False):
    u, _, vt = jnp.linalg.svd(a, full_matrices=False)
    if proper:
        u = jnp.concatenate(
            [u[..., :-1], u[..., -1:] * jnp.linalg.det(u @ vt)[..., None, None]], -1
        )
    return u @ vt


def cross_entropy(logits, labels, class_weights=1.0, label_smoothing=0.0, z_loss=0.0):
    targets = labels if labels.ndim == logits.ndim else jax.nn.one_hot(labels, logits.shape[-1])
    targets = optax.smooth_labels(targets.astype(logits.dtype), label_smoothing) * class_weights
    return optax.softmax_cross_entropy(logits, targets) + z_loss * jax.nn.logsumexp(logits, -1) ** 2


def _logits(hidden, kernel, bias, softcap):
    logits = hidden @ kernel + bias
    return logits if softcap is None else softcap * jnp.tanh(logits / softcap)


def head_cross_entropy(hidden, kernel, labels, bias=0.0, softcap=None, **options):
    return cross_entropy(_logits(hidden, kernel, bias, softcap), labels, **options)


def _kl(p_logits, q_logits):
    return optax.kl_divergence(jax.nn.log_softmax(q_logits), jax.nn.softmax(p_logits))


def _js(p_logits, q_logits, beta=0.5):
    p, q = jax.nn.log_softmax(p_logits), jax.nn.log_softmax(q_logits)
    middle = jnp.logaddexp(p + jnp.log(beta), q + jnp.log1p(-beta))
    return beta * _kl(p_logits, middle) + (1 - beta) * _kl(q_logits, middle)


def _weighted_mean(reference):
    return lambda weights, **args: jnp.average(reference(**args), weights=weights)


def _mixed(log_prob, entropy, logsumexp, _=None):
    return log_prob + entropy / 2 - logsumexp / 4


def token_stats(hidden, kernel, labels, bias=0.0, softcap=None, temperature=1.0):
    logits = _logits(hidden, kernel, bias, softcap) / temperature
    entropy = jax.scipy.special.entr(jax.nn.softmax(logits)).sum(-1)
    return -cross_entropy(logits, labels), entropy, jax.nn.logsumexp(logits, -1), logits.argmax(-1)


def distillation(
    divergence, hidden, kernel, teacher_hidden, teacher_kernel, temperature=1.0, **options
):
    of_teacher = options.pop("teacher_bias", 0.0), options.pop("teacher_softcap", None)
    teacher = jax.lax.stop_gradient(_logits(teacher_hidden, teacher_kernel, *of_teacher))
    student = _logits(hidden, kernel, options.pop("bias", 0.0), options.pop("softcap", None))
    form = {"kl": _kl, "reverse_kl": lambda p, q: _kl(q, p), "js": _js}[divergence]
    return form(teacher / temperature, student / temperature, **options)


def _any_loss(logits, sizes):
    return sizes**2 * jax.nn.logsumexp(logits, -1)


def _linear_loss(mean):
    def reference(hidden, kernel, bias, per_token):
        return _any_loss(hidden @ kernel + bias, per_token)

    def call(hidden, kernel, per_token, **options):
        return jaxops.linear_loss(_any_loss, hidden, kernel, per_token, **options)

    args = {"hidden": "bm", "kernel": "mv", "bias": "v", "per_token": "b unit"}
    return by_class(
        "linear_loss",
        args | ({"weights": "b positive"} if mean else {}),
        _weighted_mean(reference) if mean else reference,
        out="" if mean else "b",
        options=MEAN if mean else IN_THREES,
        call=call,
        variant="mean" if mean else "per_token",
    )


def _distillation(divergence, mean=False, **more):
    args = {"hidden": "bm", "kernel": "mv", "teacher_hidden": "bf", "teacher_kernel": "fv", **more}
    reference = functools.partial(distillation, divergence)
    return by_class(
        "linear_distillation_loss",
        {**args, "temperature": " count", **({"weights": "b positive"} if mean else {})},
        _weighted_mean(reference) if mean else reference,
        out="" if mean else "b",
        options={"divergence": divergence, **(MEAN if mean else IN_THREES)},
        variant=divergence,
        frozen=tuple(name for name in args if name.startswith("teacher_")),
    )


def clip_loss(a, b, scale):
    logits = scale * (a @ b.T)
    both = jax.nn.logsumexp(logits, 0) + jax.nn.logsumexp(logits, 1)
    return both / 2 - scale * (a * b).sum(-1)


def siglip_loss(a, b, scale, bias):
    signs = 2 * jnp.eye(len(a), dtype=a.dtype) - 1
    return -jax.nn.log_sigmoid(signs * (scale * (a @ b.T) + bias)).sum(-1)


def _running(index):
    def call(mean, variance, decay, ddof, nonfinite="propagate", **stats):
        stats = jaxops.BatchStats(*(stats[f"stats.{name}"] for name in jaxops.BatchStats._fields))
        options = {"decay": decay, "ddof": ddof, "nonfinite": nonfinite}
        return jaxops.update_running_stats(mean, variance, stats, **options)[index]

    def reference(mean, variance, decay, ddof, **stats):
        n = stats["stats.count"]
        new = (stats["stats.mean"], stats["stats.variance"] * n / (n - ddof))
        return decay * (mean, variance)[index] + (1 - decay) * new[index]

    old = {"mean": "b", "variance": "b positive"}
    args = {
        **dict(sorted(old.items(), reverse=bool(index))),
        **{"stats.mean": "b", "stats.variance": "b positive", "stats.count": "b count"},
        **{"decay": " unit", "ddof": " unit"},
    }
    return Op(
        "update_running_stats", args, reference, out="b", call=call, variant=next(iter(args)),
        wide=True, guarded=False, has_rule=False, largest=1e17,
    )  # fmt: skip


def _fold(index):
    def reference(kernel, kernel_bias, scale, bias, mean, variance, epsilon):
        gain = scale / jnp.sqrt(variance + epsilon)
        return (kernel * gain, (kernel_bias - mean) * gain + bias)[index]

    return Op(
        "fold_batch_norm", {"kernel": "bf", "kernel_bias": "f", **STATISTICS}, reference,
        out=("bf", "f")[index], variant=("kernel", "bias")[index],
        call=lambda **args: jaxops.fold_batch_norm(**args)[index],
        guarded=False, has_rule=False, largest=1e17,
    )  # fmt: skip


X, AB = {"x": "bf"}, {"a": "bf", "b": "bf"}
AFFINE = {"scale": "f", "bias": "f", "epsilon": " unit"}
STATISTICS = {**AFFINE, "mean": "f", "variance": "f positive"}
PENALTIES = {"label_smoothing": " unit", "z_loss": " unit"}
PROJECTION = {"hidden": "bf", "kernel": "fv", "bias": "v", "softcap": " count"}
NARROW = {**PROJECTION, "hidden": "bm", "kernel": "mv"}  # many tokens for so few features
IN_THREES = {"chunk_size": 3}
MEAN = {**IN_THREES, "reduction": "mean"}

loss = functools.partial(Op, mask="bf", wide=True)
by_row = functools.partial(Op, out="b", mask="bf", options={"axis": -1})
layer = functools.partial(Op, mask="bf", guarded=False, largest=1e17)
by_class = functools.partial(Op, out="b", mask="b", wide=True, largest=1e17)


def _sigmoid_loss(kind, reference, domain="unit"):
    args = {"logits": "bf", "targets": f"bf {domain}"}
    return loss(
        "sigmoid_loss",
        args,
        reference,
        options={"loss": kind},
        variant=kind,
        raced=kind == "squared_error",
    )


def _cdist(metric, reference):
    return Op(
        "cdist", {"a": "bf", "b": "mf"}, lambda a, b: reference(a[:, None], b[None]),
        out="bm", options={"metric": metric}, variant=metric, largest=1e17,
    )  # fmt: skip


# fmt: off
OPS = [
    Op("sqrt", {"x": "bf positive"}, lambda x: jnp.sqrt(x)),
    Op("safe_sqrt", X, lambda x: jnp.where(x > 0, jnp.sqrt(jnp.abs(x)), 0)),
    Op("maximum", {"a": "bf", "b": "f"}, lambda a, b: jnp.maximum(a, b)),
    Op("minimum", AB, lambda a, b: jnp.minimum(a, b)),
    Op("log", {"x": "bf positive"}, lambda x: jnp.log(x)),
    Op("power", {"x": "bf positive", "y": "bf unit"}, lambda x, y: x**y),
    Op("xlogy", {"x": "bf", "y": "bf positive"}, jax.scipy.special.xlogy),
    Op("log_cosh", X, lambda x: optax.log_cosh(x)),
    Op("log_diff_exp", {"a": "bf positive", "b": "bf negative"},
       lambda a, b: jnp.log(jnp.exp(a) - jnp.exp(b))),
    Op("sinc", X, lambda x: jnp.sinc(x)),
    Op("radial", {"squared": "bf positive"}, lambda squared: matern(jnp.sqrt(squared)),
       call=lambda squared: jaxops.radial(matern, squared), largest=1e30),
    Op("tanh", X, lambda x: jnp.tanh(x)),
    Op("softplus", X, jax.nn.softplus),
    Op("mish", X, jax.nn.mish),
    Op("gelu", X, jax.nn.gelu),
    Op("gelu", X, _exact_gelu, options={"approximate": False}, variant="exact", raced=False),
    Op("geglu", {"gate": "bf", "up": "bf"}, lambda gate, up: jax.nn.gelu(gate) * up),
    Op("sigmoid", X, jax.nn.sigmoid),
    Op("log_sigmoid", X, jax.nn.log_sigmoid),
    Op("softsign", X, jax.nn.soft_sign),
    Op("selu", X, jax.nn.selu),
    Op("elu", {**X, "alpha": "f", "scale": ""},
       lambda x, alpha, scale: scale * jax.nn.elu(x, alpha)),
    Op("silu", {**X, "beta": "f"}, lambda x, beta: x * jax.nn.sigmoid(beta * x)),
    Op("swiglu", {"gate": "bf", "up": "bf", "beta": ""},
       lambda gate, up, beta: gate * jax.nn.sigmoid(beta * gate) * up),
    # With their default parameters, these three take rules of their own.
    Op("elu", X, jax.nn.elu, variant="default", raced=False),
    Op("silu", X, jax.nn.silu, variant="default", raced=False),
    Op("swiglu", {"gate": "bf", "up": "bf"}, lambda gate, up: jax.nn.silu(gate) * up,
       variant="default", raced=False),

    by_row("squared_norm", X, lambda x: (x**2).sum(-1)),
    by_row("l1_norm", X, lambda x: jnp.abs(x).sum(-1)),
    by_row("l2_norm", X, lambda x: jnp.linalg.norm(x, axis=-1)),
    by_row("squared_distance", AB, lambda a, b: ((a - b) ** 2).sum(-1), largest=1e38),
    by_row("l1_distance", AB, lambda a, b: jnp.abs(a - b).sum(-1), largest=1e38),
    by_row("l2_distance", {"a": "bf", "b": "f"},
           lambda a, b: jnp.linalg.norm(a - b, axis=-1), largest=1e38),
    by_row("cosine_similarity", AB, lambda a, b: optax.cosine_similarity(a, b)),
    by_row("angle", AB, lambda a, b: jnp.arccos(optax.cosine_similarity(a, b)),
           fill=np.float32(np.pi / 2)),
    by_row("std", {**X, "ddof": " unit"},
           lambda x, ddof: x.std(-1) * jnp.sqrt(x.shape[-1] / (x.shape[-1] - ddof)), largest=1e17),
    Op("normalize", X, _unit, mask="bf"),
    _cdist("euclidean", lambda a, b: jnp.linalg.norm(a - b, axis=-1)),
    _cdist("sqeuclidean", lambda a, b: ((a - b) ** 2).sum(-1)),
    _cdist("cityblock", lambda a, b: jnp.abs(a - b).sum(-1)),
    _cdist("cosine", lambda a, b: 1 - (_unit(a) * _unit(b)).sum(-1)),
    Op("matrix_function", {"a": "bmm"}, functools.partial(through_eigh, jnp.arctan), out="bmm",
       call=_matrix_arctan, symmetric=True, largest=1e17),
    Op("polar", {"a": "bfm"}, through_svd, out="bfm"),
    Op("polar", {"a": "bmm"}, functools.partial(through_svd, proper=True), out="bmm",
       options={"proper": True}, variant="proper", raced=False),

    loss("binary_log_loss", {"probs": "bf unit", "targets": "bf unit"},
         lambda probs, targets: -targets * jnp.log(probs) - (1 - targets) * jnp.log1p(-probs)),
    loss("sigmoid_binary_cross_entropy",
         {"logits": "bf", "targets": "bf unit", "pos_weight": "f positive"}, _bce),
    _sigmoid_loss("squared_error", _squared_error),
    _sigmoid_loss("cross_entropy", lambda logits, targets: -targets * jax.nn.log_sigmoid(logits)),
    _sigmoid_loss("one_hot_error", lambda logits, targets:
                  (targets >= 1) * _squared_error(logits, targets), "around_one"),
    loss("pairwise_rank_loss", {"positive": "bf", "negative": "bf", "margin": " positive"},
         lambda positive, negative, margin: jax.nn.relu(margin - positive + negative),
         largest=1e38),

    layer("batch_norm_inference", {**X, **STATISTICS},
          lambda x, scale, bias, epsilon, mean, variance:
          (x - mean) / jnp.sqrt(variance + epsilon) * scale + bias, mask=None),
    layer("batch_norm", {**X, **AFFINE},
          lambda x, scale, bias, epsilon: _standardise(x, 0, epsilon) * scale + bias,
          mask="fb", call=lambda **args: jaxops.batch_norm(**args)[0]),
    layer("layer_norm", {**X, **AFFINE},
          lambda x, scale, bias, epsilon: _standardise(x, -1, epsilon) * scale + bias),
    layer("rms_norm", {**X, "scale": "f", "epsilon": " unit"},
          lambda x, scale, epsilon:
          x / jnp.sqrt((x**2).mean(-1, keepdims=True) + epsilon) * scale),
    layer("layer_norm", {**X, "scale": "bf", "bias": "bf"},
          lambda x, scale, bias: _standardise(x, -1, 1e-5) * scale + bias, variant="adaptive"),
    layer("group_norm", {**X, **AFFINE}, _group_norm, mask="fb", options={"groups": 2}),
    _running(0), _running(1), _fold(0), _fold(1),

    Op("embed", {"table": "bf"}, lambda table: table[_twice_each(table)],
       call=lambda table: jaxops.embed(table, _twice_each(table))),

    Op("l2_sgd_update", {"params": "bf", "grads": "bf", "learning_rate": " unit",
                         "weight_decay": " unit"},
       lambda params, grads, learning_rate, weight_decay:
       -learning_rate * grads - weight_decay * params),
    Op("global_norm", {"tree": "bf"}, lambda tree: optax.tree.norm(tree), out="", wide=True),
    Op("clip_by_global_norm", {"tree": "bf", "max_norm": " positive"},
       lambda tree, max_norm: optax.clip_by_global_norm(max_norm).update(tree, ())[0],
       guarded=False),

    Op("softmax", X, jax.nn.softmax, mask="bf", guarded=False),
    Op("log_softmax", X, jax.nn.log_softmax, mask="bf", fill=-np.inf, guarded=False,
       largest=1e38),
    by_row("logsumexp", X, lambda x: jax.nn.logsumexp(x, -1), fill=-np.inf),
    by_row("logsumexp", {**X, "weights": "bf positive"},
           lambda x, weights: jax.nn.logsumexp(x, -1, weights), fill=-np.inf, variant="weights",
           raced=False),
    by_class("softmax_entropy", {"logits": "bv"},
             lambda logits: jax.scipy.special.entr(jax.nn.softmax(logits)).sum(-1), largest=3e38),
    by_class("softmax_kl_divergence", {"p_logits": "bv", "q_logits": "bv"}, _kl, largest=1e38),
    by_class("softmax_js_divergence", {"p_logits": "bv", "q_logits": "bv"}, _js, largest=3e38),
    by_class("softmax_js_divergence", {"p_logits": "bv", "q_logits": "bv", "beta": " unit"}, _js,
             largest=3e38, variant="beta", raced=False),
    by_class("softmax_cross_entropy", {"logits": "bv"}, cross_entropy, labels=True, largest=3e38),
    by_class("softmax_cross_entropy", {"logits": "bv", "class_weights": "v positive", **PENALTIES},
             cross_entropy, labels=True, variant="options", raced=False),
    by_class("softmax_cross_entropy",
             {"logits": "bv", "labels": "bv unit", "class_weights": "v positive", **PENALTIES},
             cross_entropy, variant="soft", raced=False),

    by_class("linear_cross_entropy", PROJECTION | PENALTIES, head_cross_entropy, labels=True,
             options=IN_THREES, variant="per_token"),
    by_class("linear_cross_entropy", {**NARROW, **PENALTIES, "weights": "b positive"},
             _weighted_mean(head_cross_entropy), out="", labels=True, options=MEAN, variant="mean"),
    by_class("linear_token_stats", {**NARROW, "temperature": " around_one"},
             lambda **args: _mixed(*token_stats(**args)), labels=True, options=IN_THREES,
             call=lambda **args: _mixed(*jaxops.linear_token_stats(**args))),
    _distillation("kl", mean=True), _distillation("reverse_kl"),
    _distillation("js", beta=" unit", bias="v", softcap=" count", teacher_bias="v",
                  teacher_softcap=" count"),
    _linear_loss(mean=False), _linear_loss(mean=True),
    by_class("softmax_contrastive_loss", {**AB, "scale": " unit"}, clip_loss, mask=None,
             options=IN_THREES),
    by_class("sigmoid_contrastive_loss", {**AB, "scale": " unit", "bias": ""}, siglip_loss,
             mask=None, options=IN_THREES, variant="per_pair"),
    by_class("sigmoid_contrastive_loss", {"a": "bm", "b": "bm", "scale": " unit", "bias": ""},
             lambda **args: siglip_loss(**args).mean(), mask=None, out="", options=MEAN,
             variant="mean"),
]
# fmt: on

#: A frame is code that wraps the rules of many ops, and fits them to JAX's transforms. Each is
#: tested through one row, which has as many kinds of argument as the frame can take.
FRAMES = {
    "elementwise ops": "swiglu",
    "elementwise losses": "sigmoid_binary_cross_entropy",
    "norms and distances": "l2_distance",
    "other rules over axes": "logsumexp-weights",
    "normalisation layers": "batch_norm",
    "losses over classes": "softmax_cross_entropy-options",
    "a user's function of each entry": "radial",
    "a user's function of a matrix": "matrix_function",
    "distances of all pairs": "cdist-sqeuclidean",
    "lookups": "embed",
    "rules on pytrees": "clip_by_global_norm",
    "fused losses of each token": "linear_cross_entropy-per_token",
    "fused losses that reduce": "linear_cross_entropy-mean",
    "fused losses around a user's function": "linear_loss-per_token",
    "contrastive losses": "sigmoid_contrastive_loss-per_pair",
}


def _in_bfloat16(row_id, variant, features="f", frozen=()):
    """A chunked row as a model calls it: in bfloat16, with the default plan and options."""
    op = next(op for op in OPS if op.id == row_id)
    axes = {"hidden": f"b{features}", "kernel": f"{features}v"}
    drop = (*PENALTIES, "softcap", "temperature")
    matrices = ("hidden", "kernel", "teacher_hidden", "teacher_kernel", "a", "b")

    def held(args):
        return {k: jax.lax.stop_gradient(x) if k in frozen else x for k, x in args.items()}

    def call(**args):
        args = {k: jnp.bfloat16(x) if k in matrices else x for k, x in held(args).items()}
        return (op.call or getattr(jaxops, op.name))(**args)

    return replace(
        op,
        args={k: axes.get(k, x) for k, x in op.args.items() if k not in drop},
        reference=lambda **args: op.reference(**held(args)),
        options={k: x for k, x in op.options.items() if k != "chunk_size"},
        call=call,
        variant=variant,
    )


#: The rows that reach the forms which a GPU or TPU takes by default, at its default precision.
ACCELERATOR_ROWS = [
    _in_bfloat16("linear_cross_entropy-mean", "kept"),
    _in_bfloat16("linear_cross_entropy-per_token", "kept_per_token"),
    _in_bfloat16("linear_cross_entropy-mean", "many_tokens", "n"),
    _in_bfloat16("linear_cross_entropy-per_token", "frozen", frozen=("kernel", "bias")),
    _in_bfloat16("linear_token_stats", "bfloat16"),
    _in_bfloat16("linear_distillation_loss-kl", "bfloat16", "n"),
    _in_bfloat16("linear_loss-per_token", "kept", frozen=("per_token",)),
    _in_bfloat16("softmax_contrastive_loss", "bfloat16"),
    _in_bfloat16("sigmoid_contrastive_loss-mean", "bfloat16"),
]

#: Exports that have no gradient or are not ops. They are tested in files of their own.
NOT_DIFFERENTIABLE = {
    "BatchStats",
    "TokenStats",
    "broadcast_dynamic_shape",
    "forward_mode",
    "chunk",
    "guard",
}
