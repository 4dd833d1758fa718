"""The methods, and the search and descent loops that they share."""
