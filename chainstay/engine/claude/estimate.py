"""What a whole table would cost, going by a run over its first rows."""

from chainstay.engine.definitions import RecordedFlow
from chainstay.protocol.record import usage_and_cost
from chainstay.protocol.state import State
from chainstay.words import counted, dollars


def estimate(state: State, recorded: RecordedFlow) -> list[str]:
    """A note for the record, if `--limit` left rows out and the run has a known cost."""
    sample, cost = state.run.options.sample, usage_and_cost(state.usage)["cost_usd"]
    if not (sample and cost) or state.run.options.depth:
        return []
    (taken, in_all), from_rows, is_least = sample, {"rows"}, False
    for planned in state.plan:
        if from_rows.intersection(planned.reads):
            from_rows.add(f"steps.{planned.id}")
            step, own = recorded.steps[planned.id], usage_and_cost(state.steps[planned.id].usage)["cost_usd"] or 0
            if (planned.table or step.flows_used() or step.inner_steps()) and not getattr(step, "first_only", False):
                cost += own * (in_all / taken - 1)
            else:  # One prompt about the table grows with it, but its reply need not.
                is_least |= own > 0
    cap = recorded.flow.max_cost
    over = f", which is more than its `max_cost` of {dollars(cap)}" if cap and cost > cap else ""
    about = "at least" if is_least else "about"
    return [f"Going by {counted(taken, 'row')}, all {in_all:,} would cost {about} {dollars(cost)}{over}."]
