"""The operations of the memory suites, each for us, for blksprs and in dense PyTorch."""
