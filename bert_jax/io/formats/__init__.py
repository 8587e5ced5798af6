"""One file format in each file, from bytes to rows of cells."""
