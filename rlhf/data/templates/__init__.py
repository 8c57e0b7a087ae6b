"""From conversations to tokens through a chat template, and from a reply back to its tool calls."""
