"""What is said of a framework that is not installed, and of a model that cannot be switched."""

import contextlib
import re
import warnings
from collections.abc import Callable, Iterable, Iterator
from typing import Any


@contextlib.contextmanager
def needs(module: str, extra: str) -> Iterator[None]:
    """Surrounds the import of a framework, whose package has the name of its extra."""
    try:
        yield
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(
            f"{module} needs {extra}: run `pip install {extra}`, or install jaxops with its extra, "
            f"as `jaxops[{extra}]`",
            name=error.name,
        ) from error


def check_model(module: str, model: object, nodes: Iterable[object], base: type) -> None:
    """Refuses a model of which `convert` would silently switch nothing."""
    if not any(isinstance(node, base) for node in nodes):
        raise TypeError(
            f"{module}.convert: `model` must be or hold a Module of that framework, got "
            f"{type(model).__name__}; in Flax Linen, write the classes of `jaxops.linen`"
        )


def warn_of_own_norms(
    module: str, model: object, modules: Callable[[Any], Iterable[Any]], layers: tuple[type, ...]
) -> None:
    """Warns of the user's classes whose names say that they are norms, or if nothing can switch."""

    def has_layer(node: object) -> bool:
        return any(isinstance(each, layers) for each in modules(node))

    def is_own_norm(node: object) -> bool:
        kind = type(node)
        named = re.search(r"norm(?!al(?!i[sz]))", kind.__name__, re.IGNORECASE)
        return bool(named) and not kind.__module__.startswith(("flax.", "equinox."))

    own = {type(x).__name__ for x in modules(model) if is_own_norm(x) and not has_layer(x)}
    if own or not has_layer(model):
        found = f"leaves your own {', '.join(sorted(own))} alone" if own else "changes nothing"
        warnings.warn(
            f"{module}.convert {found}: it switches only the framework's norms and embeddings. To "
            "port a layer of your own, call `jaxops.rms_norm` or `jaxops.layer_norm` in it, as "
            "docs/migration.md shows",
            stacklevel=3,
        )
