"""Random flows go through random failures, retries, reloads and resets, and are judged by the server's own ledger.

CHAINSTAY_TEST_SEEDS=200 searches longer.
"""

import os
import random
from collections import Counter
from dataclasses import dataclass

import pytest

from tests.support.claude_script import reply, tool_use
from tests.support.flows import call, create, created, each, flow, loop, sub_flow
from tests.support.history import reset
from tests.support.released import FORMAT_1, released

KINDS = ("table", "listed", "filtered", "file", "first_only", "single", "fallback", "sub_flows", "agent")
LATER_KINDS = ("loop", "nested", "paced", "agents", "chunks")
JOBS = ("sub_flows", "paced", "loop", "nested", "agents")
ROWS = [{"id": number} for number in (0, 1, 2, 2, 3)]
SOURCES = {
    "listed": "steps.list.result.tags | default([])",
    "filtered": "steps.look.rows | selectattr('_success') | reverse | list",
    "file": "steps.read.rows",
}
# The listing's arguments change as lookups succeed, so a retry asks for it again, and may be refused.
PRELUDE = [
    each("look", "get", continue_on_error=True),
    call("list", "inspect", tags="{{ rows }}", n="{{ steps.look.succeeded }}") | {"continue_on_error": True},
    {"id": "read", "type": "read_table", "path": "rows.csv"},
]


class LedgerError(AssertionError):
    def __init__(self, kind, message):
        super().__init__(f"{kind}: {message}")
        self.kind = kind


@dataclass
class Block:
    """A step that writes ids from `base` up, which no other does."""

    kind: str
    base: int
    once: bool
    lenient: bool
    note: str = "first"

    @property
    def id(self):
        return f"{self.kind}_{self.base}"

    @property
    def has_rows(self):
        return self.kind not in ("single", "fallback", "agent")

    def steps(self):
        number = f"{{{{ row.id | int + {self.base} }}}}" if self.has_rows else self.base
        fields = {"continue_on_error": self.lenient, "timeout": 2} | ({"once": f"key {number}"} if self.once else {})
        if self.has_rows:
            fields["for_each"] = f"{{{{ {SOURCES.get(self.kind, 'steps.look.rows')} }}}}"
        if self.kind in ("sub_flows", "paced"):
            fields |= {"timeout": None, "concurrency": 1 if self.kind == "paced" else 8}
            return [sub_flow(self.id, "inner", input={"id": number}, **fields)]
        if self.kind in ("loop", "nested"):
            write = call("write", "create", id=number, note=self.note)
            write |= {"for_each": "{{ [row] }}"} if self.kind == "nested" else {}
            return [
                loop(write, call("check", "get", id=number), name=self.id) | fields | {"timeout": None, "output": {}}
            ]
        if self.kind in ("agent", "agents"):
            return [
                {"id": self.id, "type": "agent", "prompt": f"{number} {self.note}", "connections": ["acme"], **fields}
            ]
        if self.kind == "chunks":
            listed = "[{% for each in chunk %}{{ ',' * (not loop.first) }}{{ each.id | int + BASE }}{% endfor %}]"
            listed = listed.replace("BASE", str(self.base))
            size = 2 + len(self.note) % 2  # An edit regroups the rows.
            return [
                call(self.id, "create_many", ids=listed)
                | fields
                | {"rows_per_call": size, "into": self.id, "fail_when": False}
            ]
        write = call(self.id, "create", id=number, note=self.note) | fields
        if self.kind == "fallback":
            spare = create(f"spare_{self.base}", self.base + 1, catches=[self.id], recover=True)
            return [write | {"continue_on_error": False}, spare]
        return [write | ({"first_only": True} if self.kind == "first_only" else {})]


def agent_turn(request):
    content = request["messages"][0]["content"]
    number = int((content if isinstance(content, str) else content[0]["text"]).split()[0])
    if len(request["messages"]) == 1:
        return reply(tool_use("create", {"id": number}))
    return "Refused." if request["messages"][-1]["content"][0].get("is_error") else "Written."


class Story:
    """One flow, and what happens to one run of it."""

    def __init__(self, project, ledger, seed, *, plain=False):
        self.project, self.ledger, self.random, self.plain = project, ledger, random.Random(seed), plain
        self.name = f"story-{seed}"
        self.blocks = []
        self.events = []
        for _ in range(self.random.randint(3, 5)):
            self.add_block()

    def add_block(self):
        kind, base = self.random.choice(KINDS if self.plain else KINDS + LATER_KINDS), 100 * (len(self.blocks) + 1)
        once = kind not in ("first_only", "fallback") and self.random.random() < 0.3 and not self.plain
        self.blocks.insert(
            self.random.randint(0, len(self.blocks)), Block(kind, base, once, self.random.random() < 0.7)
        )

    def save(self, blocks):
        rows = self.random.sample(ROWS, self.random.randint(3, len(ROWS)))
        (self.project.directory / "rows.csv").write_text(
            "".join(f"{row}\n" for row in ["id", *(row["id"] for row in rows)])
        )
        self.project.write(
            flow(self.ledger, create("write", "{{ input.id }}"), call("check", "get", id="{{ input.id }}")), "inner"
        )
        self.project.write(
            flow(self.ledger, *PRELUDE, *(step for block in blocks for step in block.steps())), self.name
        )

    def break_things(self):
        self.ledger.clear_faults()
        chance = self.random.random
        for number in range(4):
            if chance() < 0.4:
                self.ledger.fault(refuse="busy", tool="get", where={"id": number})
        if chance() < 0.35:
            self.ledger.fault(refuse="busy", tool="inspect")
        # The first release took a gateway's error for a refusal, and that would hide its other faults.
        ways = [{"refuse": "busy"}] * 3 + [{"rpc_error": -32001}, {"status": 504, "ran": chance() < 0.5}] * (
            not self.plain
        )
        for block in self.blocks:
            if chance() < 0.4:
                number = block.base + self.random.randrange(4) * block.has_rows
                which = (
                    {"tool": "create_many"} if block.kind == "chunks" else {"tool": "create", "where": {"id": number}}
                )
                self.ledger.fault(**self.random.choice(ways), **which, times=1)
            if block.kind in JOBS and chance() < 0.4:
                self.ledger.fault(refuse="busy", tool="get", where={"id": block.base + self.random.randrange(4)})

    async def play(self):
        (self.ledger.directory / "ledger.jsonl").write_text("")
        self.save(self.blocks)
        self.break_things()
        run = (await self.project.start(None, {"rows": ROWS}, name=self.name)).id
        await self.judge(run)
        for _ in range(4):
            self.break_things()
            await self.act(run)
            await self.judge(run)
        self.ledger.clear_faults()
        await self.project.runs.retry(run, unknown="skip")
        record = await self.judge(run)
        assert self.plain or record.status == "completed" or record.error.code == "blocked", (self.events, record.error)
        if remembered := [block for block in self.blocks if block.once]:
            self.save(remembered)
            await self.judge((await self.project.start(None, {"rows": ROWS}, name=self.name)).id)

    async def act(self, run):
        action = "retry" if self.plain else self.random.choice(["retry", "skip", "reload", "reload", "from", "reset"])
        how = {"skip": {"unknown": "skip"}, "reload": {"reload": True}}.get(action, {})
        if action == "from":
            how = {
                "from_step": self.random.choice(["look", "list", *(block.id for block in self.blocks)]),
                "reload": True,
            }
        if action == "reload":
            self.random.choice(self.blocks).note = f"edit {len(self.events)}"
            self.random.choice([self.add_block, lambda: self.random.shuffle(self.blocks)])()
            self.save(self.blocks)
        self.events.append((action, how))
        await (reset(self.project.runs.client, run) if action == "reset" else self.project.runs.retry(run, **how))

    async def judge(self, run):
        record = await self.project.wait(run)
        while record.waiting:
            record = await self.project.decide(run, "skip", id=record.waiting[0].id)
        assert not record.error or record.error.code not in ("internal", "storage"), (self.events, record.error)
        made, handle = Counter(created(self.ledger)), self.project.runs.get(run)
        for block in self.blocks:
            mine = Counter(
                {number - block.base: count for number, count in made.items() if 0 <= number - block.base < 100}
            )
            owed = Counter(row["id"] for row in ROWS) if block.has_rows else Counter([0, 1])
            most = 1 if block.kind in ("first_only", "fallback") else len(ROWS)
            if mine - (Counter(set(owed)) if block.once else owed) or mine.total() > most:
                raise LedgerError(block.kind, f"{block} wrote {dict(mine)} after {self.events}")
            step = record.steps.get(block.id)
            if step and step.status == "completed" and (claimed := await self.successes(handle, block)) - mine:
                raise LedgerError(
                    block.kind, f"{block} reports {dict(claimed)} and wrote {dict(mine)} after {self.events}"
                )
        return record

    async def successes(self, handle, block):
        """The writes that a completed step says were made, less those that it says were skipped."""
        view = await handle.view()
        if block.kind in ("agent", "agents"):
            lines = await self.project.audit(handle.id)
            return Counter(
                line["arguments"]["id"] - block.base
                for line in lines
                if (line["step"], line.get("tool"), line.get("outcome")) == (block.id, "create", "succeeded")
            )
        if not block.has_rows:
            return Counter([0])
        rows = [row for row in await handle.rows_so_far(view, block.id) if row["_success"]]
        made = Counter(created(self.ledger))
        if block.kind == "first_only":
            return Counter([next((n for n in range(4) if made[block.base + n]), 0)] * bool(rows))
        if block.kind in JOBS:  # Its row succeeds even if its write was in doubt, and was skipped.
            skipped = any("skip" in str(event) for event in self.events) or "skip" in str(
                await self.project.audit(handle.id)
            )
            rows = [] if skipped else rows
        numbers = [int(row["id"]) for row in rows]
        return Counter(set(numbers) if block.once else numbers)


@pytest.mark.parametrize("seed", range(int(os.environ.get("CHAINSTAY_TEST_SEEDS", "12"))))
async def test_no_write_is_made_twice_and_each_success_has_its_write(project, ledger, claude, seed):
    claude(agent_turn)
    await Story(project, ledger, seed).play()


@pytest.mark.timeout(400)
async def test_the_same_search_finds_the_first_releases_repeated_writes(idle_project, ledger, claude, tmp_path):
    claude(agent_turn)
    idle_project.spawn_worker(env=released(FORMAT_1, tmp_path / "released"))
    wanted, found = {"first_only", "listed", "fallback"}, set()
    for seed in range(200):
        story = Story(idle_project, ledger, seed, plain=True)
        story.blocks = [block for block in story.blocks if block.kind in wanted - found]
        try:
            if story.blocks:
                await story.play()
        except LedgerError as error:
            found.add(error.kind)
        if found == wanted:
            break
    assert found == wanted
