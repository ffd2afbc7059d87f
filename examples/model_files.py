"""Finds the files of a pretrained model for the examples."""

import sys
from pathlib import Path

from huggingface_hub import hf_hub_download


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
