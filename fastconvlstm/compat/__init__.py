"""Drop-in classes and weight converters for other libraries."""

from fastconvlstm.compat.checkpoints import convert_state_dict
from fastconvlstm.compat.convlstm import ConvLSTM, ConvLSTMCell
from fastconvlstm.compat.crf import CRF
from fastconvlstm.compat.keras import from_keras

__all__ = [
    "CRF",
    "ConvLSTM",
    "ConvLSTMCell",
    "convert_state_dict",
    "from_keras",
]
