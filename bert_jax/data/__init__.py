"""Record streams, packing and batching."""
