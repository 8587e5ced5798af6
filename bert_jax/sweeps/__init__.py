"""Grids of fine-tuning runs, and tables and plots of their results."""
