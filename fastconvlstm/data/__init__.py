"""Readers for the inputs of the examples and the two papers' models.

`ecat` needs nothing more than the package does. `frames` needs ``fastconvlstm[frames]`` and the
video readers ``fastconvlstm[video]``, so nothing is imported here.
"""
