"""What a head is, and how its logits are decoded, for training and for inference alike."""
