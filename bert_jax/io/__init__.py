"""Users' files, read and written: tables, their columns and labels, and outputs."""
