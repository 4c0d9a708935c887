"""The recurrent op: one layer of any cell, in one direction."""

from fastconvlstm.ops.backends import select_backend
from fastconvlstm.ops.definition import Definition
from fastconvlstm.ops.registration import Op
from fastconvlstm.ops.rnn import flops, passes, reference
from fastconvlstm.ops.rnn.checks import check_call
from fastconvlstm.ops.rnn.deferral import DEFERRAL
from fastconvlstm.ops.rnn.problem import Gradients, Operands, Options, Results, Saved
from fastconvlstm.ops.weight_cache import weight_slot

conv_rnn = Op(
    Definition(
        name="conv_rnn",
        operands=Operands,
        options=Options,
        results=Results,
        saved=Saved,
        gradients=Gradients,
        check=check_call,
        reference=reference.conv_rnn,
        allocate_results=passes.allocate_results,
        allocate_saved=passes.allocate_saved,
        allocate_gradients=passes.allocate_gradients,
        forward=passes.fill_results,
        backward=passes.fill_gradients,
        find_slot=lambda operands: weight_slot(operands.weight_ih, operands.weight_hh),
        deferral=DEFERRAL,
        forward_flops=flops.count_forward,
        backward_flops=flops.count_backward,
        route_name=lambda operands, options: options.op_name(),
        why_reference=lambda operands, options: select_backend(operands.weight_hh.device).fallback,
    )
)
