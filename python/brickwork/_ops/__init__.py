"""The public functions: they check types, settle shapes and layouts, and call the primitives."""
