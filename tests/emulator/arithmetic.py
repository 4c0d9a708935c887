"""Instructions that use only a thread's own registers. Approximate ones are done exactly."""

import functools
import operator

import numpy as np

from tests.emulator import ptx

_FUNCTIONS = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "div": operator.truediv,
    "fma": lambda a, b, c: a * b + c,
    "neg": operator.neg,
    "abs": abs,
    "min": np.fmin,
    "max": np.fmax,
    "and": operator.and_,
    "or": operator.or_,
    "xor": operator.xor,
    "not": operator.invert,
    "rcp": np.reciprocal,
    "sqrt": np.sqrt,
    "rsqrt": lambda x: x**-0.5,
    "ex2": np.exp2,
    "lg2": np.log2,
    "tanh": np.tanh,
    "copysign": lambda sign, size: np.copysign(size, sign),
}
_COMPARISONS = {
    **{name: getattr(operator, name) for name in ("eq", "lt", "le", "gt", "ge")},
    **{"lo": operator.lt, "ls": operator.le, "hi": operator.gt, "hs": operator.ge},
    "ne": lambda a, b: (a < b) | (a > b),
}
_TO_INTEGER = {"rni": np.rint, "rzi": np.trunc, "rmi": np.floor, "rpi": np.ceil}


def _flush_denormals(values):
    return np.where(abs(values) < np.finfo("f4").tiny, values * 0, values)


def _round(exact, modifiers, type):
    """Applies the modifiers of a float result. `ptx.encode` does the usual rounding to nearest."""
    if "sat" in modifiers:
        exact = np.fmin(np.fmax(exact, 0), 1)
    if "ftz" in modifiers and type == "f32":
        exact = _flush_denormals(exact)
    for mode, toward in (("rz", 0), ("rm", -np.inf), ("rp", np.inf)):
        if mode in modifiers:
            assert type in ("f16", "f32", "f64"), type
            nearest = exact.astype(ptx.DTYPES[type])
            overshot = np.where(exact > toward, nearest > exact, nearest < exact)
            return np.where(overshot, np.nextafter(nearest, toward), nearest)
    return exact


def elementwise(threads, instruction):
    name, modifiers, (type,), (target, *sources), *_ = instruction
    values, function = [threads.read(source, type) for source in sources], _FUNCTIONS[name]
    if values[0].dtype.kind != "f":
        assert not modifiers, modifiers
        return threads.write(target, function(*values), type)
    if "ftz" in modifiers and type == "f32":
        values = map(_flush_denormals, values)
    if "NaN" in modifiers:
        function = np.minimum if name == "min" else np.maximum
    wide = np.longdouble if type == "f64" and name == "fma" else "f8"  # So that fma rounds once.
    exact = function(*(each.astype(wide) for each in values))
    threads.write(target, _round(exact, modifiers, type), type)


def multiply(threads, instruction):
    name, modifiers, (type,), (target, *sources), *_ = instruction
    if type[0] not in "su":
        return elementwise(threads, instruction)
    (part,), width = modifiers, int(type[1:])
    a, b = (threads.read(source, type) for source in sources[:2])
    wide = object if part == "hi" and width == 64 else "u8"
    product = a.astype(wide) * b.astype(wide)
    if part == "hi":
        product = (product >> width & (1 << width) - 1).astype("u8")
    total = product + threads.bits(sources[2]) if name == "mad" else product
    threads.write(target, total, f"{type[0]}{2 * width}" if part == "wide" else type)


def divide(threads, instruction):
    name, _, (type,), (target, *sources), *_ = instruction
    if type[0] not in "su":
        return elementwise(threads, instruction)
    a, b = (threads.read(source, type) for source in sources)
    remainder = np.fmod(a, b)  # It has the sign of `a`, as in C.
    threads.write(target, remainder if name == "rem" else (a - remainder) // b, type)


def shift(threads, instruction):
    name, _, (type,), (target, source, amount), *_ = instruction
    values = threads.read(source, type)
    amount = np.minimum(threads.read(amount, "u32"), 64).astype(values.dtype)
    threads.write(target, values << amount if name == "shl" else values >> amount, type)


def compare(threads, instruction):
    _, (test, *_), (type,), (target, left, right), *_ = instruction
    a, b = threads.read(left, type), threads.read(right, type)
    is_unordered = (a != a) | (b != b)
    if test in ("nan", "num"):
        result = is_unordered == (test == "nan")
    else:
        result = _COMPARISONS[test[:2]](a, b) | (is_unordered & test.endswith("u"))
    for name, column in zip(target.split("|"), result.reshape(len(a), -1).T, strict=True):
        threads.write(name, column, "pred")


def select(threads, instruction):
    target, a, b, predicate = instruction.operands
    threads.write(target, np.where(threads.bits(predicate), threads.bits(a), threads.bits(b)))


def move(threads, instruction):
    """Also joins and splits registers, as in `mov.b32 {low, high}, whole`."""
    (type,), (targets, sources) = instruction.types, map(ptx.as_vector, instruction.operands)
    if type == "pred":
        return threads.write(targets, threads.read(sources, type), type)
    width = int(type[1:])
    whole = np.stack([threads.read(each, f"u{width // len(sources)}") for each in sources], 1)
    for target, part in zip(targets, whole.view(f"u{width // len(targets) // 8}").T, strict=True):
        threads.write(target, part)


def convert(threads, instruction):
    _, modifiers, (type, source_type), (target, *sources), *_ = instruction
    values = threads.read(sources[0], source_type)
    if len(sources) == 2:  # The first goes to the upper half.
        values = np.stack([threads.read(sources[1], source_type), values], 1)
    for mode in _TO_INTEGER.keys() & modifiers:
        values = _TO_INTEGER[mode](values)
    if type == "tf32":
        bits = values.view("u4")
        half = 0x1000 if "rna" in modifiers else 0xFFF + (bits >> 13 & 1)
        values = np.where(np.isnan(values), values, ((bits + half) & 0xFFFFE000).view("f4"))
    elif type[0] not in "su":
        values = _round(values.astype("f8"), modifiers, type)
    elif values.dtype.kind == "f" or "sat" in modifiers:
        limits = np.iinfo(ptx.DTYPES[type])
        values = np.nan_to_num(values.astype(np.longdouble)).clip(limits.min, limits.max)
    threads.write(target, values, type)


def _on_bits(function):
    """Makes an instruction of a function of the operands, as 64-bit unsigned integers."""

    def execute(threads, instruction):
        (type,), (target, *sources) = instruction.types, instruction.operands
        values = [threads.read(source, type).astype("u8") for source in sources]
        threads.write(target, function(instruction, *values), type)

    return execute


def _permute_bytes(instruction, low, high, selectors):
    assert not instruction.modifiers, instruction.modifiers
    result = 0
    for index in range(4):
        selector = selectors >> 4 * index
        byte = (high << 32 | low) >> 8 * (selector & 7) & 0xFF
        result |= np.where(selector & 8, (byte >> 7) * 0xFF, byte) << 8 * index
    return result


def _look_up_logic(instruction, a, b, c, table):
    minterms = (
        (a if row & 4 else ~a) & (b if row & 2 else ~b) & (c if row & 1 else ~c)
        for row in range(8)
        if int(table[0]) >> row & 1
    )
    return functools.reduce(operator.or_, minterms, a & 0)


def _extract_field(instruction, value, position, length):
    field = value >> (position & 0xFF) << 64 - (length & 0xFF)  # At the top, to extend its sign.
    dtype = "i8" if instruction.types[0][0] == "s" else "u8"
    return field.view(dtype) >> (64 - (length & 0xFF)).view(dtype)


def _insert_field(instruction, field, value, position, length):
    mask = (1 << (length & 0xFF)) - 1 << (position & 0xFF)
    return value & ~mask | field << (position & 0xFF) & mask


def _funnel_shift(instruction, low, high, amount):
    amount = amount & 31 if "wrap" in instruction.modifiers else np.minimum(amount, 32)
    return (high << 32 | low) >> (32 - amount if "l" in instruction.modifiers else amount)


def _count_ones(instruction, value):
    return np.unpackbits(value.view("u1")).reshape(-1, 64).sum(1)


def _count_leading_zeros(instruction, value):
    return np.array([int(instruction.types[0][1:]) - each.bit_length() for each in value.tolist()])


INSTRUCTIONS = {
    **dict.fromkeys(_FUNCTIONS, elementwise),
    **{"mul": multiply, "mad": multiply, "div": divide, "rem": divide, "shl": shift, "shr": shift},
    **{"setp": compare, "selp": select, "mov": move, "cvta": move, "cvt": convert},
    "prmt": _on_bits(_permute_bytes),
    "lop3": _on_bits(_look_up_logic),
    "bfe": _on_bits(_extract_field),
    "bfi": _on_bits(_insert_field),
    "shf": _on_bits(_funnel_shift),
    "popc": _on_bits(_count_ones),
    "clz": _on_bits(_count_leading_zeros),
}
