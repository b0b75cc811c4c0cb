import anyio
import pytest
from starlette.datastructures import Headers

from bentobelt import Overloaded, Settings
from bentobelt.errors import TooLarge
from bentobelt.serving.http.bodies import Body, BodyLimits, Budget, Limit

MIB = 2**20


def test_large_bodies_share_a_budget_and_leave_room_for_smaller_ones():
    budget = Budget(Limit(16 * MIB, "max_body_bytes"), 8)
    for account in range(7):
        budget.charge(account, 16 * MIB, 16 * MIB)
    with pytest.raises(Overloaded, match="8 times max_body_bytes"):
        budget.charge("large", 0, 16 * MIB)
    for account in range(7, 22):
        budget.charge(account, MIB, MIB)
    for _ in range(2):
        with budget.account() as last:
            budget.charge(last, MIB, MIB)
            with pytest.raises(Overloaded):
                budget.charge("medium", 0, MIB)
            budget.charge("small", 2**16, 2**16)


def test_a_body_that_is_announced_and_never_sent_holds_nothing():
    budget = Budget(Limit(16 * MIB, "max_body_bytes"), 8)
    for account in range(100):
        budget.charge(account, 0, 16 * MIB)
    for account in range(7):
        budget.charge(account, 16 * MIB, 16 * MIB)
    with pytest.raises(Overloaded):
        budget.charge(7, 1, 16 * MIB)


def sender(*pieces):
    messages = [{"type": "http.request", "body": piece, "more_body": True} for piece in pieces]
    messages[-1]["more_body"] = False

    async def receive():
        return messages.pop(0)

    return receive


@pytest.mark.parametrize(
    ("kind", "start", "is_on_disk"),
    [
        ("multipart/form-data", b"--", True),
        ("audio/wav", b"RIFF", True),
        ("application/json", b"[", False),
        ("application/octet-stream", b"[", False),  # which the limits on JSON must see
        ("application/octet-stream", b" " * 2 * MIB + b"[", False),
    ],
    ids=range(5),
)
def test_a_large_upload_is_kept_on_disk_and_comes_back_whole(kind, start, is_on_disk):
    whole = start + bytes(range(256)) * 13_000

    async def round_trip():
        body = Body(Headers({"content-type": kind}))
        await body.fill(sender(*(whole[place : place + 2**18] for place in range(0, len(whole), 2**18))))
        held = len(body.in_memory)
        pieces = []
        while not body.is_read:
            pieces.append((await body.receive())["body"])
        return held, b"".join(pieces)

    assert anyio.run(round_trip) == (0 if is_on_disk else len(whole), whole)


def test_json_that_claims_to_be_an_upload_has_the_limit_of_json():
    limits = BodyLimits(Settings(max_body_bytes=100, max_upload_bytes=1000))

    async def read(*pieces):
        headers = Headers({"content-type": "application/octet-stream"})
        with limits.within("/", headers, sender(*pieces)) as receive:
            await Body(headers).fill(receive)

    anyio.run(read, b"  ", b"a", b"[" * 500)
    with pytest.raises(TooLarge, match="max_body_bytes"):
        anyio.run(read, b"  ", b" [", b"1" * 500)
    with pytest.raises(TooLarge, match="max_upload_bytes"):
        anyio.run(read, b"a" * 600, b"a" * 600)
