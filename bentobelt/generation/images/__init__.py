"""From the images in a conversation to crops for the tower, and to their places in a prompt."""
