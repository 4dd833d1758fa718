"""Generated text: styles from examples, public tasks, and rewards."""
