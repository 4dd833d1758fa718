"""What a search is for. A job is one module, whose `begin` measures, starts, and tells the loop when to stop."""
