"""Checks of what a TPU would be given. They run on the CPU plugin, and need no libtpu."""
