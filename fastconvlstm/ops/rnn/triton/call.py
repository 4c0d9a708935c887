"""A call with all that decides its routes, and the passes that those routes stand for."""

import math
from typing import NamedTuple

from triton.runtime import driver

from fastconvlstm.ops.rnn.problem import (
    Cache,
    Gradients,
    Operands,
    Options,
    ResultGradients,
    Results,
    Saved,
)
from fastconvlstm.ops.rnn.stepwise import BackwardPass, ForwardPass
from fastconvlstm.ops.rnn.triton import routes, single_step
from fastconvlstm.ops.rnn.triton.fused import FusedBackward, FusedForward
from fastconvlstm.ops.rnn.triton.launcher import Launcher
from fastconvlstm.ops.rnn.triton.layout import TritonLayout
from fastconvlstm.ops.rnn.triton.plans import Layer, describe_layer
from fastconvlstm.ops.rnn.triton.single_step import SingleStep

# Rows are numbered in 32 bits, with room for a last tile and a tap's reach. Offsets have 64.
MAX_ROWS = 2**30


class Call(NamedTuple):
    """Its routes follow from the last three fields, so other operands can take the same ones."""

    operands: Operands
    options: Options
    layer: Layer
    row_count: int
    step_layout: str | None  # See `single_step.find_layout`.

    def choose_route(self, backward: bool) -> routes.Route:
        return routes.choose_route(self.layer, self.row_count, backward, self.step_layout)

    def forward(self, results: Results, saved: Saved | None, cache: Cache) -> None:
        route, cache = self.choose_route(backward=False), self._for_this_stream(cache)
        kernels = Launcher(route, self.operands, self.options)
        if route.is_single_step:
            return SingleStep(self.operands, self.layer, kernels, cache).forward(results, saved)
        kind = FusedForward if route.gemm_plans else ForwardPass
        kind(self.operands, self.options, kernels, self._layout(route), cache).run(results, saved)

    def backward(
        self, saved: Saved, incoming: ResultGradients, gradients: Gradients, cache: Cache
    ) -> None:
        route, cache = self.choose_route(backward=True), self._for_this_stream(cache)
        kernels = Launcher(route, self.operands, self.options)
        if route.is_single_step:
            step = SingleStep(self.operands, self.layer, kernels, cache)
            return step.backward(saved, incoming, gradients)
        kind = FusedBackward if route.gemm_plans else BackwardPass
        kind(self.operands, self.options, kernels, self._layout(route), cache).run(
            saved, incoming, gradients
        )

    def _layout(self, route: routes.Route) -> TritonLayout:
        return TritonLayout(bool(route.gemm_plans) and self.layer.precision == "tf32")

    def _for_this_stream(self, cache: Cache) -> Cache:
        """Another stream would not wait for this one's packing, so each has its own weights."""
        if cache is None or not self.operands.weight_hh.is_cuda:
            return cache
        stream = driver.active.get_current_stream(self.operands.weight_hh.get_device())
        return cache.setdefault(("stream", stream), {})


def plan_call(operands: Operands, options: Options) -> Call:
    """The tensors' device is the current one."""
    batch, _, *map_size = operands.state_shape(options)
    row_count = batch * math.prod(map_size)
    if row_count > MAX_ROWS:
        raise ValueError(
            f"input: expected at most {MAX_ROWS} pixels in a batch of frames on a GPU, "
            f"got {row_count}"
        )
    layer = describe_layer(operands, options)
    return Call(operands, options, layer, row_count, single_step.find_layout(operands, options))
