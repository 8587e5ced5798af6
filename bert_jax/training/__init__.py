"""The loop that every task shares, with its optimizer, sharding, checkpoints and logs."""
