"""The boundary with PyTorch: the `operator` decorator, and what eager mode, autograd and torch.compile need."""
