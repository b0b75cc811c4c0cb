from bentobelt.checkpoints.model import Model as Model  # it was released from this module
