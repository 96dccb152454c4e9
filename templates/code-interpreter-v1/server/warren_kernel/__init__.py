"""What runs inside each Python kernel, beside the user's code."""
