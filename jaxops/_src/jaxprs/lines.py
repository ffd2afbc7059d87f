"""Which line of the user's code made an equation."""

import contextlib
import os
import sysconfig
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jax
from jax.extend.core import JaxprEqn

#: The folders of JAX and of jaxops.
OURS = (f"{Path(jax.__file__).parent}{os.sep}", f"{Path(__file__).parents[2]}{os.sep}")
_INSTALLED = tuple(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib"))


def frames_of(eqn: JaxprEqn) -> list[Any]:
    """The Python calls that made an equation, innermost first, within its own jaxpr."""
    traceback = eqn.source_info.traceback
    return [] if traceback is None else list(traceback.frames)


def users_frame(frames: Sequence[Any]) -> int | None:
    """The index of the first frame outside installed packages, or else outside JAX and jaxops."""
    indices = (
        i
        for skipped in (_INSTALLED, (contextlib.__file__,))
        for i, frame in enumerate(frames)
        if not frame.file_name.startswith((*OURS, *skipped, "<frozen"))
    )
    return next(indices, None)


def line_of(path: Sequence[JaxprEqn]) -> str:
    """The user's line behind the last of some nested equations, as " at file:line", or nothing."""
    frames = [frame for eqn in reversed(path) for frame in frames_of(eqn)]
    i = users_frame(frames)
    return "" if i is None else f" at {frames[i].file_name}:{frames[i].line_num}"
