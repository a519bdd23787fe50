"""A simulated vLLM replica: its scheduler and its wire format, on a real clock."""
