"""Finds and reads the files of a pretrained model for the examples."""

import json
import sys
from pathlib import Path

import jax.numpy as jnp
from huggingface_hub import hf_hub_download
from safetensors import SafetensorError
from safetensors.flax import load_file


def find(model, name):
    """The path of a file in a local folder, or in a model on Hugging Face."""
    if Path(model).is_dir():
        path = Path(model) / name
        return path if path.is_file() else sys.exit(f"{model} holds no {name}")
    try:
        return Path(hf_hub_download(model, name))
    except (OSError, ValueError) as error:
        sys.exit(
            f"{model} is not a folder, and its {name} could not be fetched from Hugging Face. "
            f"Name a folder that holds the file with --model.\n{error}"
        )


class Config:
    """A model's config.json. An entry that is absent or null has the default of transformers."""

    def __init__(self, model):
        self.path = find(model, "config.json")
        try:
            self.entries = json.loads(self.path.read_bytes())
        except ValueError as error:
            sys.exit(f"{self.path} is not valid JSON: {error}")
        if not isinstance(self.entries, dict):
            sys.exit(f"{self.path} must hold a JSON object")

    def get(self, key, default=None):
        """An entry, whose key may be a path such as `rope_parameters.rope_theta`."""
        value = self.entries
        for part in key.split("."):
            if not isinstance(value, dict | None):
                self.refuse(key.partition(".")[0], "an object", value)
            value = (value or {}).get(part)
        return default if value is None else value

    def refuse(self, key, expected, value):
        sys.exit(
            f"{self.path}: this example needs `{key}` to be {expected}, got {json.dumps(value)}"
        )

    def require(self, key, *implemented, default):
        """Exits unless an entry has one of the values that the example implements."""
        if (value := self.get(key, default)) not in implemented:
            self.refuse(key, " or ".join(map(json.dumps, implemented)), value)

    def number(self, key, default):
        value = self.get(key, default)
        if type(value) not in (int, float) or not value > 0:
            self.refuse(key, "a positive number", value)
        return value

    def size(self, key, default):
        if (value := self.number(key, default)) % 1:
            self.refuse(key, "a whole number", value)
        return int(value)


class Weights:
    """A model's model.safetensors, of which every weight must be taken."""

    def __init__(self, model, prefix=""):
        self.path = find(model, "model.safetensors")
        try:
            stored = load_file(self.path)
        except SafetensorError as error:
            sys.exit(f"{self.path} is not a safetensors file: {error}")
        self.left = {key.removeprefix(prefix): weight for key, weight in stored.items()}

    def take(self, key, shape):
        """A weight in float32."""
        if key not in self.left:
            sys.exit(f"{self.path} lacks the weight {key}")
        weight = self.left.pop(key)
        if weight.shape != shape or not jnp.issubdtype(weight.dtype, jnp.floating):
            sys.exit(
                f"{self.path}: {key} must hold floats of shape {shape}, "
                f"got {weight.dtype} of shape {weight.shape}"
            )
        return weight.astype(jnp.float32)

    def take_tied_head(self, table):
        """Some files repeat the embedding's table as the head."""
        key = "lm_head.weight"
        if key in self.left and not jnp.array_equal(self.take(key, table.shape), table):
            sys.exit(f"{self.path}: this example needs {key} to equal the embedding's table")

    def finish(self, *buffers):
        """Exits if a weight is left. `buffers` end the names of arrays that are no weights."""
        if unused := sorted(key for key in self.left if not key.endswith(buffers)):
            sys.exit(
                f"{self.path} holds weights that the model has no place for, {len(unused)} in all: "
                + ", ".join(unused[:3])
            )
