from fastconvlstm.ops.gpu.launch import (  # noqa: F401
    INTERPRETED,
    VECTOR,
    VECTOR_BYTES,
    Kernel,
    count_blocks,
    round_up,
)
