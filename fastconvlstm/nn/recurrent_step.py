"""One step of any cell, for models that feed each prediction back."""

from typing import Any

from torch import Tensor

from fastconvlstm.functional.recurrent import run_step
from fastconvlstm.nn.recurrent import Arguments, Recurrent


class RecurrentStep(Recurrent):
    weight_ih: Tensor | None
    weight_hh: Tensor
    bias: Tensor | None

    def __init__(self, arguments: Arguments) -> None:
        super().__init__(arguments)
        self._add_weights("", self.in_channels, arguments)
        self.reset_parameters()

    def forward(self, input: Tensor | None, hx: Any = None) -> Any:
        """Gives the next state: (h, c) for an LSTM, and h for a GRU.

        Args:
            input: (B, Cin, H, W), or (Cin, H, W) if unbatched. None steps with no input.
            hx: The state, with h and c each (B, C, H, W), or (C, H, W) if unbatched. None is zero.
        """
        weights = self._weights("")
        self._check_call(input, weights[1])
        return run_step(input, weights, hx, self._settings())
