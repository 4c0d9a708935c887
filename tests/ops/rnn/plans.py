from collections import namedtuple

from fastconvlstm.ops.rnn import cpu_fused, passes

Plan = namedtuple("Plan", "tile keep_weights block_rows chunk threads span")


def plan_of(operands, options):
    """The plan on which the C++ kernels finish a forward pass, or None with pixels in lanes."""
    results = passes.allocate_results(operands, options)
    plan = cpu_fused.run_forward(operands, options, results, None)
    return plan and Plan(*plan)
