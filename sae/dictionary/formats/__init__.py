"""Each library's file format for a dictionary."""
