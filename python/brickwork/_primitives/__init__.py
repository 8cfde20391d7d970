"""The C++ operations with their gradients, on plain tensors and layouts.

An operand has three parts: its stored tensor, the layout of that (None if dense), and whether it stands for
the transpose of what is stored.
"""
