"""How other libraries store the weights of one recurrent cell."""

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any, NamedTuple

from fastconvlstm.ops.arguments import check_choice
from fastconvlstm.ops.rnn.cells import GRU, LSTM


class StoredConvolution(NamedTuple):
    name: str
    gates: str
    reads: str = "xh"
    bias: str | None = None


@dataclass
class Source:
    """Describes a hand-written ConvLSTM or ConvGRU cell to :func:`convert_state_dict`.

    Args:
        convolutions: A tuple (name, gates, reads) for each of the cell's convolutions. `name` is
            that of its module. `gates` lists its output channels, from "ifgo" for an LSTM or
            "rzn" for a GRU. `reads` is "xh" (the default) for the input joined with h, "hx" for
            the other order, or "x" or "h" alone. Where weights are bare parameters, `name` is
            the weight's key, and a fourth entry is the key of its bias.
        z_keeps_h: True for a GRU with h' = z h + (1 - z) n, and False for h' = (1 - z) h + z n.
            A GRU's description must say which.
        reset_after: Whether a GRU applies r after the candidate's convolution of h.
        activation: The activation that the converted cell must have, if it must have one.
        peepholes: The keys of an LSTM's peepholes for i, f and o, each (1, C, H, W).
        channels_last: Whether a weight is (*kernel, in_channels, out_channels), as in Keras.
        unused: Keys that the cell saves but never reads.

    Example:
        >>> lstm = Source([("gates", "igfo", "hx")])
        >>> gru = Source([("conv_gates", "rz"), ("conv_can", "n")], z_keeps_h=False)
    """

    convolutions: Sequence[Any]
    _: KW_ONLY
    z_keeps_h: bool | None = None
    reset_after: bool = False
    activation: str | None = None
    peepholes: Sequence[str] = ()
    channels_last: bool = False
    unused: Sequence[str] = ()

    def __post_init__(self) -> None:
        self.convolutions = [_parse(each) for each in self.convolutions]
        of_input, of_hidden = (
            "".join(each.gates for each in self.convolutions if operand in each.reads)
            for operand in "xh"
        )
        self.gates = GRU.gates if set(of_hidden) & set(GRU.gates) else LSTM.gates
        if not sorted(of_input) == sorted(of_hidden) == sorted(self.gates):
            raise ValueError(
                f"convolutions: expected each gate of {self.gates!r} once for x and once for h, "
                f"got {of_input!r} for x and {of_hidden!r} for h"
            )
        if self.gates == GRU.gates and self.z_keeps_h is None:
            raise ValueError("z_keeps_h: expected True or False for a GRU, got None")
        if self.reset_after and any("n" in c.gates and len(c.reads) > 1 for c in self.convolutions):
            raise ValueError(
                "convolutions: expected separate ones of x and h for n, since reset_after is True, "
                "got a joined one"
            )


def _parse(entry: Any) -> StoredConvolution:
    is_tuple = isinstance(entry, (tuple, list)) and 2 <= len(entry) <= 4
    if not is_tuple or not all(isinstance(each, str) for each in entry[:3]):
        raise TypeError(f"convolutions: expected tuples (name, gates, reads), got {entry!r}")
    convolution = StoredConvolution(*entry)
    check_choice("reads", convolution.reads, ("xh", "hx", "x", "h"))
    return convolution


def raft_cell(number: str = "") -> Source:
    """RAFT's separable GRU numbers the convolutions of its two steps."""
    names = zip(("convz", "convr", "convq"), "zrn", strict=True)
    return Source([(name + number, gate, "hx") for name, gate in names], z_keeps_h=False)


_NDRPLZ = Source([("conv", "ifog")])

# The cells of each library. Some have both an LSTM and a GRU.
SOURCES = {
    "ndrplz": [_NDRPLZ],
    "torchgeo": [_NDRPLZ],
    "utae-paps": [_NDRPLZ, Source([("in_conv", "zr"), ("out_conv", "n")], z_keeps_h=False)],
    "metnet": [
        _NDRPLZ,
        Source(
            [("conv_zr", "zr"), ("conv_h1", "n", "x"), ("conv_h2", "n", "h")],
            z_keeps_h=True,
            reset_after=True,
        ),
    ],
    "e2vid": [
        Source([("Gates", "ifog")]),
        Source([("update_gate", "z"), ("reset_gate", "r"), ("out_gate", "n")], z_keeps_h=False),
    ],
    "keras": [
        Source(
            [("kernel", "ifgo", "x", "bias"), ("recurrent_kernel", "ifgo", "h")], channels_last=True
        )
    ],
    "openstl": [
        Source(
            [("conv_x.0", "ifgo", "x"), ("conv_h.0", "ifgo", "h")],
            unused=("conv_o.0.weight", "conv_last.weight"),
        )
    ],
    "hzzone": [Source([("_conv", "ifgo")], peepholes=("Wci", "Wcf", "Wco"))],
    "rvt": [Source([("conv1x1", "fiog")])],
    "raft": [raft_cell()],
    "torchvision": [raft_cell()],
    "rvm": [Source([("ih.0", "rz"), ("hh.0", "n")], z_keeps_h=False)],
    "dgmr": [
        Source(
            [("read_gate_conv", "r"), ("update_gate_conv", "z"), ("output_conv", "n")],
            z_keeps_h=True,
            activation="relu",
        )
    ],
}
