"""The two papers' architectures."""

from fastconvlstm.models.checkpoints import checkpoint_of, load_model
from fastconvlstm.models.events import EventModel
from fastconvlstm.models.interactions import InteractionModel

__all__ = ["EventModel", "InteractionModel", "checkpoint_of", "load_model"]
