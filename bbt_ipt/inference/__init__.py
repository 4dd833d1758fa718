"""Using a finished run: predicting and exporting."""
