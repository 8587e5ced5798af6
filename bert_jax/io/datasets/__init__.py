"""The layouts of known data sets and annotation tools."""
