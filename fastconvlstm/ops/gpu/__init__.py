"""What the Triton kernels of all ops share. Only `first_use` imports without triton."""
