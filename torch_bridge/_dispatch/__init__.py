"""What a fix is, and how it becomes a kernel of torch's dispatcher."""
