"""Claim from groups in turn."""
