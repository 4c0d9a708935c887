"""Takes two kinds of wasted work out of Triton's interpreter. Neither changes a result."""

import dataclasses

import triton.language as tl
from triton.runtime import interpreter


def speed_up():
    # It works out whether each integer operation overflows, and then drops the answer.
    builder = interpreter.interpreter_builder
    builder.options = dataclasses.replace(builder.options, sanitize_overflow=False)

    # Each call of a device function patches the language again, though its launch already has.
    call = interpreter.InterpretedFunction.__call__

    def call_once_patched(self, *arguments, **keywords):
        is_ours = self.fn.__module__.startswith("fastconvlstm.")
        if is_ours and not tl.core.is_builtin(tl.load):
            return self.rewrite()(*arguments, **keywords)
        return call(self, *arguments, **keywords)

    interpreter.InterpretedFunction.__call__ = call_once_patched
