"""Writes docs/ops.md from the docstrings. `tests/test_docs.py` fails while that page is stale."""

import ast
import inspect
import itertools
import pkgutil
import re
import textwrap
from pathlib import Path

ROOT = Path(__file__).parents[1]
PAGE = ROOT / "docs/ops.md"

OPS = {
    "Arithmetic": "sqrt safe_sqrt log power xlogy log_cosh maximum minimum",
    "Activations": "sigmoid log_sigmoid softplus tanh softsign elu selu silu swiglu gelu geglu "
    "mish",
    "Norms and directions": "squared_norm l1_norm l2_norm normalize std",
    "Distances": "squared_distance l1_distance l2_distance cosine_similarity angle cdist",
    "Matrices": "matrix_function polar",
    "Layers": "layer_norm rms_norm group_norm batch_norm BatchStats update_running_stats "
    "batch_norm_inference fold_batch_norm embed",
    "The softmax family": "softmax log_softmax logsumexp",
    "Losses on one prediction": "binary_log_loss sigmoid_binary_cross_entropy sigmoid_loss "
    "pairwise_rank_loss",
    "Losses over classes": "softmax_cross_entropy softmax_entropy softmax_kl_divergence "
    "softmax_js_divergence",
    "Losses that never hold their logits": "linear_cross_entropy linear_token_stats TokenStats "
    "linear_distillation_loss linear_loss softmax_contrastive_loss sigmoid_contrastive_loss",
    "Updates": "l2_sgd_update global_norm clip_by_global_norm",
    "Shapes": "broadcast_dynamic_shape",
}
TOOLS = {
    "Rules and debugging": "guard forward_mode debug.find_nan debug.Finding rules.elementwise "
    "rules.define testing.check_rule",
    "Plots": "plotting.plot_op plotting.plot_error",
}

INTRO = """\
# The ops

<!-- Written by `python scripts/write_reference.py`. Edit the docstrings, not this file. -->

Every op is `jaxops.<name>`. Imports from a family's module, such as `jaxops.losses`, work too, but
new ops are not added there. In the formulas, `y` is the result and `g` its cotangent.
[The contract](contract.md) gives what all ops share: dtypes, masks and reductions. The classes for
Flax, Equinox and optax are [on their own page](migration.md).

{table}

The examples assume these lines:

```python
import jax
import jax.numpy as jnp
import numpy as np

import jaxops

np.set_printoptions(precision=4, suppress=True)
```
"""


def names(*groups):
    return [name for group in groups for listed in group.values() for name in listed.split()]


def _find(name):
    return pkgutil.resolve_name(f"jaxops:{name}")


def _anchor(name):
    return name.replace(".", "").lower()


def _signature(name, fun):
    parameters = inspect.signature(fun).parameters.values()
    bare = inspect.Signature([p.replace(annotation=p.empty) for p in parameters])
    return "\n".join(textwrap.wrap(f"jaxops.{name}{bare}", 96, subsequent_indent="    "))


def _section(title, body):
    if title == "Examples":
        return f"```pycon\n{body}\n```"
    if title == "Args":
        return re.sub(r"^(\**\w+):", r"- `\1`:", body, flags=re.MULTILINE)
    if title == "See also":
        body = re.sub(r"`(.*?)`", lambda name: f"[{name[0]}](#{_anchor(name[1])})", body)
    return f"{title}: {' '.join(body.split())}"


def _prose(fun):
    """A docstring, with its sections as Markdown."""
    return re.sub(
        r"^(Args|Returns|See also|Examples):\n((?:    .*\n|\n(?=    ))+)",
        lambda found: _section(found[1], textwrap.dedent(found[2]).rstrip()) + "\n",
        inspect.getdoc(fun) + "\n",
        flags=re.MULTILINE,
    )


def _fields(cls):
    """The strings that follow the fields in a class, which Python does not keep."""
    for file in sorted((ROOT / "jaxops").rglob("*.py")):
        for node in ast.parse(file.read_text(encoding="utf-8")).body:
            if isinstance(node, ast.ClassDef) and node.name == cls.__name__:
                pairs = itertools.pairwise(node.body)
                found = [(a, b) for a, b in pairs if isinstance(a, ast.AnnAssign)]
                return "".join(f"- `{a.target.id}`: {b.value.value}\n" for a, b in found)
    raise LookupError(f"no class {cls.__name__} in the source")


def _entry(name):
    found = _find(name)
    if inspect.isclass(found):
        return f"### `{name}`\n\n{_prose(found)}\n{_fields(found)}"
    return f"### `{name}`\n\n```text\n{_signature(name, found)}\n```\n\n{_prose(found)}"


def page():
    rows = ["| name | what it is |", "|---|---|"]
    for name in names(OPS, TOOLS):
        summary = inspect.getdoc(_find(name)).partition("\n")[0]
        summary = re.sub(r"`([^`]*\|[^`]*)`", lambda code: f"<code>{code[1]}</code>", summary)
        rows.append(f"| [`{name}`](#{_anchor(name)}) | {summary.replace('|', '&#124;')} |")
    parts = [INTRO.format(table="\n".join(rows))]
    for title, listed in (OPS | TOOLS).items():
        parts += [f"## {title}\n", *map(_entry, listed.split())]
    return "\n".join(parts)


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
