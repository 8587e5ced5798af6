"""Each task in a file or a folder, which `registry` lists. `common` has what they share."""
