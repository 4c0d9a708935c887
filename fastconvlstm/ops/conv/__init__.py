"""A plain convolution, on the engine that the recurrent kernels use."""
