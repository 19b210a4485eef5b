"""A table of prompts through message batches, whose worker is killed three times. The benchmark has the full size."""

import asyncio
import json
import threading
from collections import Counter

from tests.support.claude_script import hold, reply
from tests.support.project import until

SCHEMA = {"type": "object", "properties": {"double": {"type": "integer"}}, "required": ["double"]}
STEP = {"id": "ask", "type": "agent", "via": "batch", "for_each": "{{ rows }}", "prompt": "{{ row.n }} twice?"}


def number_in(request):
    return int(request["messages"][0]["content"].split()[0])


def double(request):
    return reply(json.dumps({"double": 2 * number_in(request)}))


async def three_kills(project, api, size, env=None):
    """Kills with a batch created and its id unheard, amid its results, and with the expired rows' batch under way."""
    batches, never, seen = api.batches, threading.Event(), set()
    batches.faults = {"create": [hold(never)], "results": [None, hold(never)]}

    def expires_once(body):
        number = number_in(body)
        return number % 100 == 7 and number not in seen and not seen.add(number)

    batches.expire = expires_once
    project.write({"max_cost": size / 100 * 3, "steps": [STEP | {"output_schema": SCHEMA}]})
    run_id = (await project.start(None, rows=[{"n": number} for number in range(size)])).id

    async def is_waiting_again():
        progress = (await project.runs.get(run_id).view()).record.steps["ask"].progress or {}
        return len(batches.made) == 2 and "batched" in progress and progress["done"]

    for moment in (lambda: batches.made, lambda: batches.calls.count("results") == 2, is_waiting_again):
        worker = project.spawn_worker(env=env)
        await until(moment, timeout=600)
        worker.kill()
        await asyncio.to_thread(worker.wait)
        if batches.made[0].ended:
            batches.open.clear()
    batches.open.set()
    project.spawn_worker(env=env)
    record = await project.wait(run_id)

    assert (record.status, api.rejections) == ("completed", []), record.error
    assert [(row["n"], row["double"]) for row in record.output["rows"]] == [(n, 2 * n) for n in range(size)]
    assert Counter(map(number_in, api.requests)) == Counter(range(size))
    assert [len(each.requests) for each in batches.made] == [size, len(seen)]
    assert round(record.cost_usd, 8) == round(api.dollars, 8) == round(size * 0.000035, 8)
    return record
