"""Estimates the time of a compiled program from its text.

TPU: the compiler's own cycle counts. GPU: a roofline for each kernel, plus its launch, which
ignores the cache and elementwise arithmetic. A branch counts as its cheapest side. A collective
counts at the rate of the link, and nothing overlaps.
"""

import math
import re
from typing import NamedTuple

_BYTES_PER_S, _LAUNCH_S = 3e12, 3e-6
_HALF_FLOPS, _TF32_FLOPS, _FLOAT32_FLOPS = 8e14, 4e14, 6e13
_LINK_BYTES_PER_S = 4e11  # NVLink, one way
_TPU_HZ = 1.5e9
_UPDATE_OPERAND = {"dynamic-update-slice": 1, "scatter": 2}  # these write into their first
_COLLECTIVES = ("all-reduce", "all-gather", "reduce-scatter", "all-to-all", "collective-permute")
_INSTRUCTION = re.compile(r"\s*(?:ROOT )?%(\S+) = (\(.*?\)|\S+) ([a-z-]+)\((.*?)\)(?:,|$)")
_ARRAY = re.compile(r"\b(pred|[a-z]+(\d+))\[([\d,]*)\]")


class Cost(NamedTuple):
    seconds: float = 0.0
    kernels: int = 0
    bytes_sent: float = 0.0
    """What each device sends to the others."""
    branches: int = 0
    """At each of these, a GPU waits until the host has read the condition."""


def cost(hlo: str, platform: str) -> Cost:
    """What a program takes, over all turns of its loops."""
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


def _fusion_bytes(inner: dict[str, _Step]) -> float:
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
            elif user.opcode not in _UPDATE_OPERAND or user.operands[0] != value.name:
                return _bytes(value.shape)
        return min(total, _bytes(value.shape))

    writes = (s for s in inner.values() if s.opcode in _UPDATE_OPERAND)
    updates = [inner[s.operands[_UPDATE_OPERAND[s.opcode]]] for s in writes]
    written = sum(_bytes(s.shape) for s in updates) or _bytes([*inner.values()][-1].shape)
    return written + sum(read(s) for s in inner.values() if s.opcode == "parameter")


def _kernel_seconds(step: _Step, steps: dict[str, _Step], bodies: dict[str, str]) -> float:
    if step.opcode.startswith("fusion"):
        inner = _parse(bodies[_callee("calls", step)])
        moved = _fusion_bytes(inner)
        products = sum(_product_seconds(s, inner) for s in inner.values())
    else:
        shapes = [_ARRAY.search(step.shape)[0], *(steps[n].shape for n in set(step.operands))]
        moved, products = sum(map(_bytes, shapes)), _product_seconds(step, steps)
        if '"beta":1' in step.text:  # cuBLAS takes about a pass to add its product to an array
            products += _bytes(shapes[0]) / _BYTES_PER_S
    return max(moved / _BYTES_PER_S, products) + _LAUNCH_S


def _bytes_sent(step: _Step, steps: dict[str, _Step]) -> float:
    own = sum(_bytes(steps[name].shape) for name in step.operands)
    if step.opcode.startswith("all-gather"):  # the shape of a start repeats its operands
        return _bytes(step.shape) - own * (2 if step.opcode.endswith("-start") else 1)
    return 2 * own if step.opcode.startswith("all-reduce") else own


def _callee(role: str, step: _Step) -> str:
    return re.search(rf"{role}=%([\w.-]+)", step.text)[1]


def _step_cost(step: _Step, steps: dict[str, _Step], bodies: dict[str, str], platform: str) -> Cost:
    if step.opcode == "while":
        known = re.search(r'known_trip_count":\{"n":"(\d+)', step.text)
        known = known or re.search(r"constant\((\d+)\)", bodies[_callee("condition", step)])
        if known is None:
            raise ValueError("a loop's trip count depends on the data: estimate it unmasked")
        return Cost(*(int(known[1]) * x for x in _cost(_callee("body", step), bodies, platform)))
    if step.opcode == "conditional":
        branches = re.findall(r"_computations?=(\{.*?\}|\S+)", step.text)
        names = re.findall(r"%([\w.-]+)", " ".join(branches))
        cheapest = min(_cost(branch, bodies, platform) for branch in names)
        return cheapest._replace(branches=cheapest.branches + 1)
    if step.opcode in ("call", "async-start"):
        return _cost(_callee("(?:to_apply|calls)", step), bodies, platform)
    if step.opcode.removesuffix("-start") in _COLLECTIVES:
        sent = _bytes_sent(step, steps)
        return Cost(sent / _LINK_BYTES_PER_S + _LAUNCH_S, 1, sent)
    if platform == "tpu":
        cycles = re.search(r'"estimated_cycles":"(\d+)"', step.text)
        return Cost(int(cycles[1]) / _TPU_HZ, 1) if cycles else Cost()
    runs = step.opcode in ("fusion", "fusion-start", "custom-call", "copy")
    if runs and 'custom_call_target="AllocateBuffer"' not in step.text:
        return Cost(_kernel_seconds(step, steps, bodies), 1)
    return Cost()


def _cost(name: str, bodies: dict[str, str], platform: str) -> Cost:
    steps = _parse(bodies[name])
    costs = (_step_cost(step, steps, bodies, platform) for step in steps.values())
    return Cost(*map(sum, zip(*costs, strict=True)))
