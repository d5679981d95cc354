"""What the check runs under PyTorch, each in a process of its own."""
