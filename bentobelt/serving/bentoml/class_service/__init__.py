"""The service of a class that was written for `@bentoml.service`. It keeps BentoML's semantics.

With one worker, BentoML makes the instance in the server's process. With more, `front.py` is there in its place, and
each worker process has the whole service behind `worker.py`.
"""
