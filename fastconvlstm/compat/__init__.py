"""Drop-in classes and weight converters for other libraries."""

from fastconvlstm.compat.checkpoints import convert_state_dict
from fastconvlstm.compat.convlstm import ConvLSTM
from fastconvlstm.compat.convlstm_cell import ConvLSTMCell
from fastconvlstm.compat.crf import CRF
from fastconvlstm.compat.keras import from_keras
from fastconvlstm.compat.sources import Source
from fastconvlstm.compat.verification import check_conversion

__all__ = [
    "CRF",
    "ConvLSTM",
    "ConvLSTMCell",
    "Source",
    "check_conversion",
    "convert_state_dict",
    "from_keras",
]
