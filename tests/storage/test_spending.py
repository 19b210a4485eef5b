import asyncio

from chainstay.storage.blobs import Blobs
from chainstay.storage.cipher import Cipher
from chainstay.storage.spending import Hold, SpendingLog


async def test_of_many_processes_that_want_the_last_dollars_only_as_many_get_one_as_there_are(tmp_path):
    logs = [SpendingLog(Blobs(str(tmp_path), Cipher(None)), "spending") for _ in range(4)]

    async def take(number):
        def apply(spending):
            if spending.committed < 25:
                spending.holds[str(number)] = Hold(amount=1)
            return str(number) in spending.holds

        return await logs[number % 4].update(apply)

    assert sum(await asyncio.gather(*map(take, range(100)))) == 25
