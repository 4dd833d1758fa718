"""Limits that hold wherever rows come from: a file, Python or a request."""

MOST_OPTIONS = 500
"""Labels of a task, or options of a row."""
MOST_TURNS = 200
MOST_ANSWER_TOKENS = 1024
"""Of a reference. A longer one is learned up to there."""
MOST_NEW_TOKENS = 4096
MOST_TEXT_TOKENS = 32_768
"""Of one text. A prompt for generation is read whole up to there, if it fits the model."""
