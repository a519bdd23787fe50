"""The configuration: `settings` holds its values, and `load` makes them from a file or flags."""
