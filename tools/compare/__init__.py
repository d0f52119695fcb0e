"""Compares the folders that //tools/train writes."""
