"""Writes the public surface of the installed jaxops to release.json, for test_release.py.

Run it on a release. What an earlier release recorded stays, since it is still promised.
"""

import base64
import inspect
import json
import pickle
import sys
from pathlib import Path

import jaxops


def parameters(thing):
    """The name, kind and default of each parameter."""
    return [
        [p.name, p.kind.name, None if p.default is p.empty else repr(p.default)]
        for p in inspect.signature(thing).parameters.values()
    ]


def surface():
    """Each public name with its parameters, or with `None` if those are a framework's."""
    frameworks = [jaxops.equinox, jaxops.linen, jaxops.nnx, jaxops.optax]
    public = [
        m for name, m in sys.modules.items() if name.startswith("jaxops") and "._" not in name
    ]
    things = ((module, name, getattr(module, name)) for module in public for name in module.__all__)
    return {
        f"{module.__name__}:{name}": None
        if module in frameworks and inspect.isclass(thing)
        else parameters(thing)
        for module, name, thing in things
    }


if __name__ == "__main__":
    file = Path(__file__).with_name("release.json")
    record = json.loads(file.read_text()) if file.exists() else {"signatures": {}, "pickles": []}
    stored = {name: getattr(jaxops, name) for name in jaxops.__all__}, jaxops.BatchStats(1, 2, 3)
    record["signatures"] |= surface()
    record["pickles"].append(base64.b64encode(pickle.dumps(stored)).decode())
    lines = ",\n".join(f"{json.dumps(k)}: {json.dumps(v)}" for k, v in record["signatures"].items())
    file.write_text(
        f'{{"pickles": {json.dumps(record["pickles"])},\n"signatures": {{\n{lines}\n}}}}\n'
    )
