"""Everything that only programs for blksprs 0.2b4 to 2.4 need."""
