"""A Unix cron expression as a Temporal schedule.

Temporal reads cron text differently. It takes a sixth field as the year, wants both day fields to match, and fires
twice or not at all in the hour that the clocks change. So it is given calendars, and never the text.
"""

import re
from bisect import bisect_left
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from datetime import UTC, datetime, timedelta
from itertools import islice, pairwise, takewhile
from zoneinfo import ZoneInfo, available_timezones

from cronsim import CronSim, CronSimError
from temporalio.client import ScheduleCalendarSpec, ScheduleIntervalSpec, ScheduleRange, ScheduleSpec

from chainstay.errors import ChainstayError, suggest

_NICKNAMES = {
    "@hourly": "0 * * * *",
    "@daily": "0 0 * * *",
    "@midnight": "0 0 * * *",
    "@weekly": "0 0 * * 0",
    "@monthly": "0 0 1 * *",
    "@yearly": "0 0 1 1 *",
    "@annually": "0 0 1 1 *",
}
_FIELDS = {
    "minute": "0 to 59",
    "hour": "0 to 23",
    "day": "1 to 31",
    "month": "1 to 12 or JAN to DEC",
    "weekday": "0 to 7 or SUN to SAT, where Sunday is both 0 and 7",
}
_FORM = "--cron takes five fields: minute, hour, day, month and weekday, such as '0 9 * * MON-FRI'."
_VALUE = r"(\d{1,2}|[A-Z]{3})"
_TERM = re.compile(rf"(\*|{_VALUE}(-{_VALUE})?)(/\d{{1,2}})?", re.ASCII | re.IGNORECASE)
_HORIZON = timedelta(days=30 * 365)
_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
_SECOND, _MINUTE, _HOUR, _DAY = (timedelta(seconds=count) for count in (1, 60, 3600, 86_400))


@dataclass(frozen=True)
class _ClockChange:
    at: datetime
    before: timedelta
    after: timedelta
    """The zone's offsets from UTC."""

    @property
    def wall_times(self) -> tuple[datetime, datetime]:
        """The start and end of the local times that are skipped or repeated."""
        naive = self.at.replace(tzinfo=None)
        return naive + min(self.before, self.after), naive + max(self.before, self.after)


def find_zone(name: str) -> ZoneInfo:
    known = available_timezones() - {"localtime"}
    if name not in known:
        guess = suggest(name, sorted(known), "zones").partition("Known")[0]
        message = f"There is no time zone {name!r}. {guess}--timezone takes a name such as Europe/Berlin."
        raise ChainstayError("invalid_input", message)
    return ZoneInfo(name)


class Cron:
    """Raises for text that Unix cron would not take, and for a time that never comes."""

    def __init__(self, written: str, zone: ZoneInfo, now: datetime) -> None:
        self._text = _NICKNAMES.get(written.strip().lower(), written)
        self._zone = zone
        self._now = now
        _check(self._text.split())
        try:
            self._fields = CronSim(self._text, now)
            next(self._fields)
        except (CronSimError, StopIteration):
            raise _refusal(f"The time {written!r} never comes. Check its day and month.") from None
        self._changes = list(_clock_changes(zone, now))
        offsets = [offset for change in self._changes for offset in (change.before, change.after)]
        if self._text.split()[1:] == ["*"] * 4 and offsets and not any(offset % _HOUR for offset in offsets):
            self._zone, self._changes = ZoneInfo("UTC"), []  # Every hour is alike, so the clocks do not matter.

    def spec(self) -> ScheduleSpec:
        fields = self._fields
        times = ScheduleCalendarSpec(
            minute=_ranges(fields.minutes), hour=_ranges(fields.hours), month=_ranges(fields.months)
        )
        days = _ranges(fields.days)
        weekdays = _ranges(day % 7 for day in fields.weekdays if isinstance(day, int))
        if fields.day_and:
            calendars = [replace(times, day_of_month=days, day_of_week=weekdays)]
        else:
            calendars = [replace(times, day_of_month=days), replace(times, day_of_week=weekdays)]
        skip, instants = self._around_clock_changes()
        for day in self._days_without_midnight() if weekdays != [ScheduleRange(0, 6)] else ():
            if next(self._times(day, day + _DAY), None):
                calendars.append(_on(day, times))
            else:
                skip.append(_on(day, times))
        # Intervals count from the epoch, so each of these first comes at its instant, and next after the horizon.
        intervals = [ScheduleIntervalSpec(instant - _EPOCH) for instant in instants]
        return ScheduleSpec(calendars=calendars, intervals=intervals, skip=skip, time_zone_name=self._zone.key)

    def shortest_gap(self) -> timedelta:
        """The least time between two runs."""
        now = self._now.replace(tzinfo=None)
        coming = islice(self._times(now, now + _HORIZON), 1500)
        gap = min((later - earlier for earlier, later in pairwise(coming)), default=_HORIZON)
        lost = max((change.after - change.before for change in self._changes), default=timedelta())
        return gap - lost if gap > lost else gap

    def _around_clock_changes(self) -> tuple[list[ScheduleCalendarSpec], list[datetime]]:
        """The local times to leave out, and the instants that take their place.

        As in Unix cron, a skipped time runs when the clocks change and a repeated one runs at its first passing,
        while a job whose minute or hour starts with `*` simply follows the clock.
        """
        skip: list[ScheduleCalendarSpec] = []
        instants: list[datetime] = []
        follows_clock = any(field.startswith("*") for field in self._text.split()[:2])
        for change in self._changes:
            start, end = change.wall_times
            due = self._due(start, end)
            if change.after > change.before:
                if due and not follows_clock:
                    skip += _calendars(start, end)
                    instants.append(change.at)
            elif due and not follows_clock:
                # Both passings read alike and are left out, so the run needs a second of its own.
                # Temporal repeats all of an hour that repeats in part, and always a whole hour later.
                until = end + (_HOUR if (end - start) % _HOUR else (-end.minute % 60) * _MINUTE)
                skip += _calendars(start, end if self._due(end, until) else until)
                instants += [(time - change.before + _SECOND).replace(tzinfo=UTC) for time in due]
            elif change.before > timedelta():
                # East of Greenwich, Temporal misses a passing, or fires in the repeated hour for the hour before.
                offsets = change.before, change.after
                instants += [(time - offset).replace(tzinfo=UTC) for offset in offsets for time in due]
                if not due and self._due(start - _HOUR, start):
                    skip += _calendars(start, end)
        return skip, instants

    def _days_without_midnight(self) -> list[datetime]:
        """West of Greenwich, Temporal gives such a day the weekday of the day before. So it goes by its date."""
        skipping = (change for change in self._changes if change.before < min(change.after, timedelta()))
        return [start for change in skipping if (start := change.wall_times[0]).hour == start.minute == 0]

    def _due(self, start: datetime, end: datetime) -> list[datetime]:
        return list(self._times(start, end))

    def _times(self, start: datetime, end: datetime) -> Iterator[datetime]:
        """By the wall clock, as if it never changed."""
        return takewhile(lambda time: time < end, CronSim(self._text, start - _SECOND))


def _check(fields: list[str]) -> None:
    if fields and fields[0].startswith(("TZ=", "CRON_TZ=")):
        raise _refusal(f"Give the zone with --timezone. {_FORM}")
    if fields and fields[0].startswith("@"):
        raise _refusal(f"{fields[0]} is not one of {', '.join(_NICKNAMES)}. For an interval, use --every.")
    if len(fields) != len(_FIELDS):
        extra = " Unix cron has no field for seconds or years; for seconds, use --every." * (len(fields) > len(_FIELDS))
        raise _refusal(f"{_FORM} This has {len(fields)}.{extra}")
    for index, ((name, values), field) in enumerate(zip(_FIELDS.items(), fields, strict=True)):
        alone = " ".join(field if each == index else "*" for each in range(len(fields)))
        if not all(map(_TERM.fullmatch, field.split(","))) or not _parses(alone):
            raise _refusal(
                f"The {name} {field!r} is not valid. It takes {values}, with `*`, lists, rising ranges and steps "
                f"such as */5, but not `?`, `L`, `W` or `#`. {_FORM}"
            )


def _parses(text: str) -> bool:
    try:
        CronSim(text, _EPOCH)
    except CronSimError:
        return False
    return True


def _refusal(message: str) -> ChainstayError:
    return ChainstayError("invalid_input", message)


def _clock_changes(zone: ZoneInfo, now: datetime) -> Iterator[_ClockChange]:
    def offset(time: datetime) -> timedelta:
        return time.astimezone(zone).utcoffset() or timedelta()

    def change_on(day: datetime) -> datetime:
        minutes = bisect_left(range(1441), True, key=lambda count: offset(day + count * _MINUTE) != offset(day))
        return day + minutes * _MINUTE

    yesterday = now.astimezone(UTC).replace(second=0, microsecond=0) - _DAY
    days = [yesterday + count * _DAY for count in range(_HORIZON.days)]
    for day, (before, after) in zip(days, pairwise(map(offset, days)), strict=False):
        if before != after:
            yield _ClockChange(change_on(day), before, after)


def _calendars(start: datetime, end: datetime) -> list[ScheduleCalendarSpec]:
    """Calendars that match each whole minute from `start` until `end`."""
    hours: dict[datetime, list[int]] = {}
    for count in range((end - start) // _MINUTE):
        time = start + count * _MINUTE
        hours.setdefault(time.replace(minute=0), []).append(time.minute)
    return [
        _on(hour, ScheduleCalendarSpec(minute=_ranges(minutes), hour=_ranges([hour.hour])))
        for hour, minutes in hours.items()
    ]


def _on(day: datetime, times: ScheduleCalendarSpec) -> ScheduleCalendarSpec:
    return replace(times, day_of_month=_ranges([day.day]), month=_ranges([day.month]), year=_ranges([day.year]))


def _ranges(values: Iterable[int]) -> list[ScheduleRange]:
    ranges: list[ScheduleRange] = []
    for value in sorted(set(values)):
        start = ranges.pop().start if ranges and ranges[-1].end == value - 1 else value
        ranges.append(ScheduleRange(start, value))
    return ranges
