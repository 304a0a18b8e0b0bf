"""Methods that train prompts."""
