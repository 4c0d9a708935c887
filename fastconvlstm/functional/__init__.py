"""The ops as functions of tensors."""
