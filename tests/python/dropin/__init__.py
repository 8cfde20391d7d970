"""Tests of the blksprs package. A package, so that its files may share names with those beside it."""
