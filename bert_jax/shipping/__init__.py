"""Exports for ONNX Runtime, which are run and scored before they are kept."""
