"""Which models a process serves: their versions, placement and memory, and how they are loaded and unloaded."""
