"""What pre-training predicts. Each value of `objective.name` is a file here, with a `make`."""
