from bentobelt.serving.service import service as service  # it was released from this module
