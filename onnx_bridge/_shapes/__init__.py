"""Sizes known only at run time, and arrays padded to hold them."""
