"""One ConvLSTM layer, in one direction, over a whole sequence."""
