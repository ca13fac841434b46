"""The XLA device beside eager CPU PyTorch. docs/parity.md has the command and the rules."""
