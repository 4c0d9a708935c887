"""Takes wasted work, idle warnings and a false error out of Triton's interpreter."""

import dataclasses

import numpy as np
import triton.language as tl
from triton.runtime import interpreter


def speed_up():
    # It works out whether each integer operation overflows, and then drops the answer.
    builder = interpreter.interpreter_builder
    builder.options = dataclasses.replace(builder.options, sanitize_overflow=False)

    # Each call of a device function patches the language again, though its launch already has.
    call = interpreter.InterpretedFunction.__call__

    def call_once_patched(self, *arguments, **keywords):
        if not (tl.core.is_builtin(tl.load) or tl.core.is_builtin(tl.core.load)):
            return self.rewrite()(*arguments, **keywords)
        return call(self, *arguments, **keywords)

    interpreter.InterpretedFunction.__call__ = call_once_patched

    # It builds a table of all dtypes to look up one.
    find_dtype, dtypes = interpreter._get_np_dtype, {}

    def find_dtype_once(dtype):
        if dtype.name not in dtypes:
            dtypes[dtype.name] = find_dtype(dtype)
        return dtypes[dtype.name]

    interpreter._get_np_dtype = find_dtype_once

    # It gives a scalar comparison its operands' dtype, and Triton 3.9 then refuses such a mask.
    load, store = interpreter._interpreter.load, interpreter._interpreter.store
    interpreter._interpreter.load = lambda at, mask, *rest: load(at, mask != 0, *rest)
    interpreter._interpreter.store = lambda at, values, mask: store(at, values, mask != 0)

    # Saturated gates overflow, and masked lanes hold anything. A card does not warn of that.
    run = interpreter.GridExecutor.__call__

    def run_quietly(self, *arguments, **keywords):
        with np.errstate(all="ignore"):
            return run(self, *arguments, **keywords)

    interpreter.GridExecutor.__call__ = run_quietly
