"""Tokenizers and vocabulary learning."""
