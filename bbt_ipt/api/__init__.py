"""The front door: the public functions and the estimator, and what turns their keywords into jobs."""
