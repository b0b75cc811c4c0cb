import asyncio

import pytest

import bentobelt


def test_fan_out_keeps_order_and_its_limit():
    running = [0]

    async def double(number):
        running.append(running[-1] + 1)
        for _ in range(10 - number):
            await asyncio.sleep(0)
        running.append(running[-1] - 1)
        return 18 // number

    assert asyncio.run(bentobelt.fan_out(double, [1, 2, 3, 6, 9], limit=3)) == [18, 9, 6, 3, 2]
    assert max(running) == 3
    with pytest.raises(ZeroDivisionError):
        asyncio.run(bentobelt.fan_out(double, [1, 0]))
