"""From a request's text to token ids, and back."""
