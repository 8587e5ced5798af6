"""Workdirs, checkpoints, and the model folders of Hugging Face and TensorFlow 1."""
