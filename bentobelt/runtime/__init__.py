"""Running Runnables: runners, replicas, lanes and the thread of each device. No HTTP, and no language models."""
