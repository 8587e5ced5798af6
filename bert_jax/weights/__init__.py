"""Weights from elsewhere: workdirs, Hugging Face folders and Hub ids."""
