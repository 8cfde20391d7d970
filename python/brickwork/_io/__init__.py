"""Files, and the sparse formats of other libraries."""
