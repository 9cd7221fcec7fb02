"""The tensor functions, with one module for each operation, and their gradients."""
