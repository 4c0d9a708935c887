"""Chooses the back end that runs a call."""

from fastconvlstm.ops.rnn.problem import Options

# These back ends run only an LSTM with no geometry.
_PLAIN_LSTM_ONLY = (
    "cpu",
    # The Triton kernels:
    "triton",
)


def choose_route(options: Options) -> Options:
    if options.backend in _PLAIN_LSTM_ONLY and (options.cell != "lstm" or options.has_geometry()):
        return options._replace(backend="reference")
    return options
