"""What the remaining stages will take on this machine."""
