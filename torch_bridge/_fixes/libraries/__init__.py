"""Fixes of other libraries, each of which comes on when its library is imported."""
