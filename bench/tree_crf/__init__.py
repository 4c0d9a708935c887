"""Tree-CRF workloads, and the peers that run them."""
