"""Tables, pages and pictures of tasks, subspaces and runs."""
