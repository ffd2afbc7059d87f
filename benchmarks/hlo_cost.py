"""Estimates the time of a compiled program from its text.

TPU: the compiler's own cycle counts. GPU: a roofline for each kernel, plus its launch, which
ignores the cache and elementwise arithmetic. A branch counts as its cheapest side.
"""

import math
import re
from typing import NamedTuple

_BYTES_PER_S, _LAUNCH_S = 3e12, 3e-6
_HALF_FLOPS, _TF32_FLOPS, _FLOAT32_FLOPS = 8e14, 4e14, 6e13
_TPU_HZ = 1.5e9
_INSTRUCTION = re.compile(r"\s*(?:ROOT )?%(\S+) = (\(.*?\)|\S+) ([a-z-]+)\((.*?)\)(?:,|$)")
_ARRAY = re.compile(r"\b(pred|[a-z]+(\d+))\[([\d,]*)\]")


def cost(hlo: str, platform: str) -> tuple[float, int]:
    """The seconds and the kernel launches of a program."""
    bodies = dict(re.findall(r"^(?:ENTRY )?%(\S+) \(.*?\{\n(.*?)^\}", hlo, re.S | re.M))
    return _cost(re.search(r"^ENTRY %(\S+)", hlo, re.M)[1], bodies, platform)


def _dims(shape: str) -> list[int]:
    return [int(n) for n in _ARRAY.search(shape)[3].split(",") if n]


def _bytes(shape: str) -> float:
    sizes = [(int(bits or 8) / 8, dims.split(",")) for _, bits, dims in _ARRAY.findall(shape)]
    return sum(width * math.prod(int(n) for n in dims if n) for width, dims in sizes)


class _Step(NamedTuple):
    name: str
    opcode: str
    shape: str
    operands: list[str]
    text: str


def _parse(body: str) -> dict[str, _Step]:
    found = filter(None, map(_INSTRUCTION.match, body.splitlines()))
    return {m[1]: _Step(m[1], m[3], m[2], re.findall(r"%([\w.-]+)", m[4]), m.string) for m in found}


def _product_seconds(step: _Step, steps: dict[str, _Step]) -> float:
    if step.opcode != "dot" and "__cublas" not in step.text:
        return 0.0
    left = steps[step.operands[0]].shape
    axes = re.search(r'lhs_contracting_dim\w+(?:=\{|":\[)(.*?)[\]}]', step.text)[1]
    depth = math.prod(_dims(left)[int(i)] for i in re.findall(r"\d+", axes))
    rate = _HALF_FLOPS
    if left.startswith("f32"):
        rate = _FLOAT32_FLOPS if "highest" in step.text.lower() else _TF32_FLOPS
    return 2 * depth * math.prod(_dims(step.shape)) / rate


def _fusion_bytes(step: _Step, inner: dict[str, _Step]) -> float:
    """What a kernel moves. Slices and updates in place count only their own size."""

    def users(value: _Step) -> list[_Step]:
        return [s for s in inner.values() if value.name in s.operands]

    def read(value: _Step) -> float:
        total = 0.0
        for user in users(value):
            if user.opcode == "bitcast" or (user.opcode == "select" and users(user)):
                total += read(user)
            elif user.opcode in ("slice", "dynamic-slice", "gather"):
                total += _bytes(user.shape)
            elif user.opcode != "dynamic-update-slice" or user.operands[0] != value.name:
                return _bytes(value.shape)
        return min(total, _bytes(value.shape))

    updates = [inner[s.operands[1]] for s in inner.values() if s.opcode == "dynamic-update-slice"]
    written = sum(_bytes(s.shape) for s in updates) or _bytes(step.shape)
    return written + sum(read(s) for s in inner.values() if s.opcode == "parameter")


def _kernel_seconds(step: _Step, steps: dict[str, _Step], bodies: dict[str, str]) -> float:
    if step.opcode == "fusion":
        inner = _parse(bodies[_callee("calls", step)])
        moved = _fusion_bytes(step, inner)
        products = sum(_product_seconds(s, inner) for s in inner.values())
    else:
        shapes = [_ARRAY.search(step.shape)[0], *(steps[n].shape for n in set(step.operands))]
        moved, products = sum(map(_bytes, shapes)), _product_seconds(step, steps)
    return max(moved / _BYTES_PER_S, products) + _LAUNCH_S


def _callee(role: str, step: _Step) -> str:
    return re.search(rf"{role}=%([\w.-]+)", step.text)[1]


def _cost(name: str, bodies: dict[str, str], platform: str) -> tuple[float, int]:
    """The seconds and the kernel launches of one computation."""
    steps, costs = _parse(bodies[name]), []
    for step in steps.values():
        if step.opcode == "while":
            known = re.search(r'known_trip_count":\{"n":"(\d+)', step.text)
            known = known or re.search(r"constant\((\d+)\)", bodies[_callee("condition", step)])
            if known is None:
                raise ValueError("a loop's trip count depends on the data: estimate it unmasked")
            seconds, kernels = _cost(_callee("body", step), bodies, platform)
            costs.append((seconds * int(known[1]), kernels * int(known[1])))
        elif step.opcode == "conditional":
            branches = re.findall(r"_computations?=(\{.*?\}|\S+)", step.text)
            names = re.findall(r"%([\w.-]+)", " ".join(branches))
            costs.append(min(_cost(branch, bodies, platform) for branch in names))
        elif step.opcode == "call":
            costs.append(_cost(_callee("to_apply", step), bodies, platform))
        elif platform == "tpu":
            if cycles := re.search(r'"estimated_cycles":"(\d+)"', step.text):
                costs.append((int(cycles[1]) / _TPU_HZ, 1))
        elif step.opcode in ("fusion", "custom-call", "copy"):
            costs.append((_kernel_seconds(step, steps, bodies), 1))
    return sum(c[0] for c in costs), sum(c[1] for c in costs)
