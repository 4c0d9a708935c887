"""Chooses the back end that runs a call."""

from fastconvlstm.ops.backends import Choice, select_backend
from fastconvlstm.ops.rnn.problem import Operands, Options

# These back ends run only an LSTM with no geometry.
_PLAIN_LSTM_ONLY = ("cpu",)


def choose_route(operands: Operands, options: Options) -> Choice:
    choice = select_backend(operands.weight_hh.device)
    if lacks_kernels(choice.name, options):
        return Choice("reference", "the kernels run only an LSTM with no stride or dilation")
    return choice


def lacks_kernels(backend: str, options: Options) -> bool:
    return backend in _PLAIN_LSTM_ONLY and (options.cell != "lstm" or options.has_geometry())
