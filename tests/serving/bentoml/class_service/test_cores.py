import contextvars

import torch

from bentobelt.serving.bentoml.class_service.cores import TorchThreads, busy_workers


def test_a_batch_beside_others_gets_its_share_of_the_cores_and_anything_else_what_the_user_had():
    threads = TorchThreads()
    threads._cores = 8
    before = torch.get_num_threads()

    def fitted(busy):
        busy_workers.set(busy)
        threads.fit()
        return torch.get_num_threads()

    try:
        torch.set_num_threads(3)
        assert [contextvars.copy_context().run(fitted, busy) for busy in (1, 2, 4, 16, 1)] == [3, 3, 2, 1, 3]
    finally:
        torch.set_num_threads(before)
