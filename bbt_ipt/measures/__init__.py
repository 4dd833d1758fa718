"""How good an answer is: losses, metrics and the rule that picks a result."""
