"""Whole training steps, each written for brickwork, for the blksprs API, densely, and for other peers."""
