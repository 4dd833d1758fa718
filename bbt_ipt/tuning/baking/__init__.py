"""What baking needs besides its job: questions about a prompt, the teacher's answers, and a check of each line."""
