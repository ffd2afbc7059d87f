"""Reads the text on which an example trains, and turns all of it into tokens."""

import sys

import numpy as np
from tokenizers import Tokenizer


def read_text(path):
    """The text, without a byte order mark and with line ends of any system read as newlines."""
    try:
        text = path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        sys.exit(f"{path} must be saved as UTF-8: {error}")
    except OSError as error:
        sys.exit(f"{path} cannot be read: {error.strerror}")
    if "\0" in text:
        sys.exit(f"{path} must be saved as UTF-8, but holds zero bytes, as UTF-16 does")
    return text


def tokenize(text, path, vocabulary):
    """The ids of the whole text by the tokenizer.json at `path`, for a model of that vocabulary."""
    try:
        tokenizer = Tokenizer.from_str(read_text(path)).compile()
        # The file may hold the truncation and the padding of its last use, meant for one sequence.
        ids = np.array(tokenizer.encode(text, truncation=None, padding=None).ids, np.int32)
    except ValueError as error:
        sys.exit(f"{path} cannot be used as a tokenizer: {error}")
    if (largest := ids.max(initial=0)) >= vocabulary:
        sys.exit(
            f"{path} gives {tokenizer.id_to_token(largest)!r} the id {largest}, but the model has "
            f"only {vocabulary} tokens"
        )
    return ids
