"""What runs together, and when. Needs neither torch nor BentoML.

`Batcher` groups concurrent calls to any function. The other modules are bentobelt's own.
"""

from adaptive_batching.batcher import Batcher
from adaptive_batching.calls import QueueFull
from adaptive_batching.policy import Batching

__all__ = ["Batcher", "Batching", "QueueFull"]
