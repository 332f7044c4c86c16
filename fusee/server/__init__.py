"""The OpenAI-compatible server. HTTP and text are handled in one process, and the step loop runs in another."""
