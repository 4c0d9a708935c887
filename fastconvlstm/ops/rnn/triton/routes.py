"""Chooses how a pass runs. It depends on shapes and the card, and nothing is timed."""

import functools
from typing import NamedTuple

from fastconvlstm.ops.gpu.launch import VECTOR, round_up
from fastconvlstm.ops.rnn.cells import CELLS
from fastconvlstm.ops.rnn.triton import plans, tiles
from fastconvlstm.ops.rnn.triton.plans import LONG_SUM_TERMS, PART, Layer, StepPlan

# A GEMM that takes this long at the card's peak, about 20 microseconds, hides cuDNN's launch.
LONG_STEP_CYCLES = 32768


class Route(NamedTuple):
    """Each plan is that of one stage."""

    gate_plans: tuple[StepPlan, ...]
    gemm_plans: tuple[StepPlan, ...] = ()  # Empty if cuDNN convolves.
    is_single_step: bool = False
    why_cudnn: str | None = None

    def describe(self) -> str:
        if not self.gemm_plans:
            text = "cuDNN and gate kernels"
        else:
            plan = self.gemm_plans[0]
            text = f"implicit GEMM, tiles of {plan.rows} pixels by {plan.channels} channels"
            text += f", split-K {plan.splits}" if plan.splits > 1 else ""
        return f"single step: {text}" if self.is_single_step else text


def _is_short(layer: Layer, row_count: int) -> bool:
    """True if launches, more than arithmetic, bound a step."""
    multiply_adds = row_count * len(layer.gate_order) * layer.taps * layer.hidden_channels**2
    rate = plans.find_table(layer).multiply_adds * layer.card.multiprocessors
    return multiply_adds < LONG_STEP_CYCLES * rate


def find_why_cudnn(layer: Layer, row_count: int, backward: bool) -> str | None:
    """None if the step kernel should do the convolution itself."""
    if layer.precision == "float64":
        return "the fused GEMM has no float64"
    if layer.card.major < 8:
        return "the fused GEMM needs compute capability 8.0"
    if backward and layer.taps > 1 and layer.padding_mode in ("reflect", "replicate"):
        return f"the fused GEMM has no gradient of {layer.padding_mode} padding"
    if _is_short(layer, row_count):
        return None
    if plans.find_table(layer) is tiles.SCALAR_TABLE:
        return "a long step in full float32, or with channels that are no multiple of 8"
    # Backward, fusing saves only one map. Forward it saves all the gates' sums, twice.
    if backward or layer.taps * layer.hidden_channels >= 2 * LONG_SUM_TERMS:
        return "a long step, where fusing saves little"
    return None


@functools.lru_cache(maxsize=1024)
def choose_route(layer: Layer, row_count: int, backward: bool, step_layout: str | None) -> Route:
    """`step_layout` is None unless the call is one that `single_step.py` can run."""
    stages = range(len(CELLS[layer.cell].stages))
    gate_plans = [plans.plan_gates(layer, stage) for stage in stages]
    if step_layout and backward:
        (plan,) = gate_plans
        if step_layout == "nchw":
            # A warp covers 32 pixels of a channel, and a row a whole sector of the NHWC gates.
            plan = plan._replace(nchw_states=True, rows=32, channels=PART, part=PART)
        return Route((plan,), is_single_step=True)
    if why_cudnn := find_why_cudnn(layer, row_count, backward):
        return Route(tuple(gate_plans), why_cudnn=why_cudnn)
    gemm_plans = [
        plans.plan_gemm(
            layer, stage, *plans.choose_tile(layer, stage, row_count, backward), backward
        )
        for stage in stages
    ]
    if step_layout and _is_short(layer, row_count):
        joined = layer.in_channels + round_up(layer.hidden_channels, VECTOR)
        plan = gemm_plans[0]._replace(in_channels=joined)
        if step_layout == "nchw":  # Each such element needs registers for an address of its own.
            plan = plan._replace(nchw_states=True, channels=PART)
        return Route((), (plan,), is_single_step=True)
    gate_plans = [
        plan._replace(splits=gemm.splits) for plan, gemm in zip(gate_plans, gemm_plans, strict=True)
    ]
    return Route(tuple(gate_plans), tuple(gemm_plans))
