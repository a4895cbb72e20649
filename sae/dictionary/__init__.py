"""The dictionary, its sparse codes and its files."""
