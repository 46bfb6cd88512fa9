"""The operations that every dialect has, with portable defaults."""
