"""Rows of unequal length, stored as flat values and offsets."""
