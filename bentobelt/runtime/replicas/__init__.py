"""The instances of a Runnable, and the threads and processes that they run on."""
