"""Repositories and folders in the Hugging Face layout."""
