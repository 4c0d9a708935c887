"""The ConvLSTM contenders, which several suites share."""
