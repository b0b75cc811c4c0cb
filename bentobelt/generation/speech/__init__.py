"""Speech to text with Whisper, on the engine."""
