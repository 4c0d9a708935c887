"""Readers for the inputs of the two papers' models.

`ecat` needs nothing more than the package does. The video readers need ``fastconvlstm[video]``,
so nothing is imported here.
"""
