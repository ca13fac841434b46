"""A folder for each tool, and beside them what the tools share."""
