"""`compare`: where a program leaves the CPU's result."""
