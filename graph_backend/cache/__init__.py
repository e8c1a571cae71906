"""The cache on disk. Imports no torch, and never runs what it stores."""
