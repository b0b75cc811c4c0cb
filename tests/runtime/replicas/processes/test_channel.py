import random
import socket
from concurrent.futures import ThreadPoolExecutor

import pytest

from bentobelt.runtime.replicas.processes.channel import Channel, Kind


def test_what_several_threads_post_to_a_full_socket_arrives_whole_and_in_each_ones_order():
    ours, theirs = map(Channel, socket.socketpair())
    chance = random.Random(0)
    sizes = (0, 1, 1000, 500_000)
    sent = [
        [[chance.randbytes(chance.choice(sizes)) for _ in range(count % 4)] for count in range(30)] for _ in range(4)
    ]
    sent[0].append([b"x"] * 2000)

    def post(number):
        for parts in sent[number]:
            ours.post(Kind.ITEM, number, parts)

    with ThreadPoolExecutor(4) as pool:  # they end though nobody reads
        list(pool.map(post, range(4)))
    arrived = [[] for _ in sent]
    for _ in range(sum(map(len, sent))):
        message = theirs.receive()
        arrived[message.number].append(message.parts)
    assert arrived == sent
    ours.hang_up()
    with pytest.raises(EOFError):
        theirs.receive()
    theirs.send(Kind.END)  # to nobody
