"""What is solved: problems as users state them, and their checked, tensor form."""
