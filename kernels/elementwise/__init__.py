"""The one traversal that elementwise ops share, and `define`: a client of `op`, like any other."""
