"""Plain data, and the numerics in PyTorch."""
