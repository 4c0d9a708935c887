"""The two papers' models as contenders, beside the same networks in plain PyTorch."""
