from bentobelt.serving.ray_serve import ray_app as ray_app  # it was released from this module
