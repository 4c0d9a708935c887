from collections import namedtuple

from fastconvlstm.ops.convlstm import cpu_winograd, passes

Plan = namedtuple(
    "Plan", "tile keep_weights block_rows chunk history_rows threads teams span ahead"
)


def plan_of(operands, options):
    """The plan on which the C++ kernels finish a forward pass."""
    results = passes.allocate_results(operands, options)
    return Plan(*cpu_winograd.run_forward(operands, options, results, None))
