"""What the methods with prompts share."""
