"""The two switches, shared by all threads. Read them as attributes of this module."""

validation = True
contiguous = True
