"""What every layer shares: records, settings, errors and plumbing."""
