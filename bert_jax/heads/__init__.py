"""Each head in a file: its Flax module, its decoding, its output columns and its export."""
