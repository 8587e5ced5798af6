"""Record streams, readers of text and tables, and batching."""
