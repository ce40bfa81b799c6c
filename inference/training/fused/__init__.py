"""Trains and validates fused models. `pipeline` has the whole path."""
