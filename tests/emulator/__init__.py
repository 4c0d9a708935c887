"""Compiles Triton kernels for cards that are not here, and runs their PTX with NumPy.

    def check(dtype):  # At the top level of a module under tests/.
        ...  # Launches kernels as usual, on CPU tensors, and asserts what it likes.

    run_on([80, 90], check, torch.bfloat16)
    for kernel in compile_for([75, 100], check, torch.bfloat16):  # Meta tensors will do here.
        assert kernel.spilled_bytes == 0

`pytest -p tests.emulator.plugin --card 90` runs whole tests in this way.

The emulator raises `Fault` for an access outside the launch's tensors, a misaligned access, a race
between warps or programs, and a hang. Memory and registers that nothing wrote hold NaN. It does not
model ptxas, weak memory ordering, races within a warp, streams, cuDNN, sm_100 or time.
"""

from tests.emulator.cards import CARDS, SMALL_SHARED_BYTES
from tests.emulator.memory import Fault
from tests.emulator.worker import compile_for, run_on

__all__ = ["CARDS", "SMALL_SHARED_BYTES", "Fault", "compile_for", "run_on"]
