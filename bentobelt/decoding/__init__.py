"""From logits to text: sampling, grammars, stop strings and tool calls."""
