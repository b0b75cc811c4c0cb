"""Reading a turn as it streams, into events."""
