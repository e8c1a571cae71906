"""What other compilers write into their folders: restored for a start, and stored after it."""
