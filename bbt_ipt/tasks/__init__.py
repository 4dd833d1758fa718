"""Labelled rows, from the gym's folders and from users' own files."""
