"""The feature index, search and inspection."""
