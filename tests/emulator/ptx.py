"""Parses the PTX that Triton emits, and converts between its types and a register's bits."""

import re
from typing import NamedTuple

import numpy as np

DTYPES = {
    "pred": np.dtype(bool),
    "bf16": np.dtype("u2"),
    "tf32": np.dtype("f4"),
    **{f"f{8 * size}": np.dtype(f"f{size}") for size in (2, 4, 8)},
    **{f"s{8 * size}": np.dtype(f"i{size}") for size in (1, 2, 4, 8)},
    **{f"{kind}{8 * size}": np.dtype(f"u{size}") for kind in "ub" for size in (1, 2, 4, 8)},
}


class Instruction(NamedTuple):
    name: str  # Such as "ld".
    modifiers: tuple[str, ...]  # Such as ("global", "v4").
    types: tuple[str, ...]  # Such as ("b32",).
    operands: tuple  # Strings, or tuples of them for {vectors} and [address + terms].
    guard: str | None
    text: str


class Code(NamedTuple):
    parameters: list[str]
    instructions: list[Instruction]
    labels: dict[str, int]


def parse(ptx):
    entry = re.sub(r"//.*|^\s*\.(loc|pragma)\b.*", "", ptx[ptx.index(".entry") :], flags=re.M)
    head, body = entry.split("\n{", 1)
    code = Code(re.findall(r"\w+_param_\d+", head), [], {})
    body = re.split(r"^\s*\.(?:file|section)\b", body, flags=re.M)[0]
    for statement in body.split(";"):
        # Braces around inline assembly only limit the scope of its registers' names.
        prefix, text = re.fullmatch(r"((?:[\s{}]|[$\w]+:\s)*)(.*)", statement, re.S).groups()
        for label in re.findall(r"([$\w]+):", prefix):
            code.labels[label] = len(code.instructions)
        if text and not text.startswith("."):
            code.instructions.append(_parse_instruction(" ".join(text.split())))
    return code


def _parse_instruction(text):
    guard, opcode, rest = re.fullmatch(r"(?:@(\S+) )?([\w.:]+) ?(.*)", text).groups()
    name, *suffixes = opcode.split(".")
    types = tuple(each for each in suffixes if each.removesuffix("x2") in DTYPES)
    modifiers = tuple(each.split("::")[0] for each in suffixes if each not in types)
    operands = tuple(
        tuple(re.findall(r"[^\s,+]+", operand[1:-1])) if operand[0] in "{[" else operand
        for operand in re.findall(r"\{.*?\}|\[.*?\]|[^\s,]+", rest)
    )
    return Instruction(name, modifiers, types, operands, guard, text)


def parse_constant(text):
    """Its 64 bits, or None for a name. Floats are written as their bits, as in 0f3F800000."""
    if re.fullmatch(r"0[fd][0-9A-Fa-f]{8,16}", text):
        return int(text[2:], 16)
    return int(text.rstrip("U"), 0) % 2**64 if re.match(r"-?\d", text) else None


def as_vector(operand):
    return operand if isinstance(operand, tuple) else (operand,)


def decode(bits, type):
    """Gives a packed type, such as f16x2, a last axis of two. Bfloat16 becomes float32."""
    element = type.removesuffix("x2")
    dtype, count = DTYPES[element], 1 + type.endswith("x2")
    if type == "pred":
        return bits != 0
    values = bits.astype(f"u{dtype.itemsize * count}").view(dtype)
    if element == "bf16":
        values = (values.astype("u4") << 16).view("f4")
    elif element == "tf32":  # Tensor cores ignore the low 13 bits.
        values = (values.view("u4") & 0xFFFFE000).view("f4")
    return values.reshape(*bits.shape, 2) if count == 2 else values


def encode(values, type):
    """Rounds to nearest, and extends the sign of a signed type."""
    element = type.removesuffix("x2")
    dtype = DTYPES[element]
    if element == "bf16":
        bits = values.astype("f4").view("u4")
        values = np.where(np.isnan(values), 0x7FFF, (bits + 0x7FFF + (bits >> 16 & 1)) >> 16)
    values = values.astype(dtype, order="C", copy=False)
    if type.endswith("x2"):
        values = values.view(f"u{2 * dtype.itemsize}")[..., 0]
    elif dtype.kind == "f":
        values = values.view(f"u{dtype.itemsize}")
    return values.astype("u8")
