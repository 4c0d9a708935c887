"""The cards that kernels can be compiled for."""

# By compute capability: multiprocessors, and the shared memory that one program may have.
CARDS = {
    75: (40, 64 << 10),  # T4
    80: (108, 163 << 10),  # A100
    86: (82, 99 << 10),  # RTX 3090
    89: (128, 99 << 10),  # RTX 4090
    90: (132, 227 << 10),  # H100
    100: (148, 227 << 10),  # B200
    120: (170, 99 << 10),  # RTX 5090
}
SMALL_SHARED_BYTES = 99 << 10
GRID_LIMITS = (2**31 - 1, 65535, 65535)
