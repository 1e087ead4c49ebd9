"""Progress of a stage, with its rate and time left, on standard error and in the dashboard."""

import shutil
import sys
import time
import uuid
from dataclasses import dataclass, field

from dkt.runtime.workers import current_client

TOPIC = "dkt-progress"

QUIET_SECONDS = 1.0  # a stage that is over sooner prints nothing
REFRESH_SECONDS = 0.5
PUBLISH_SECONDS = 2.0  # each report costs the scheduler a message
LOG_SECONDS = 30.0


@dataclass
class Progress:
    """Counts a stage's items. Those that an earlier run finished do not count towards the rate."""

    name: str
    noun: str
    total: int = 0
    done: int = 0
    reused: int = 0
    figures: dict[str, float] = field(default_factory=dict)
    _id: str = field(default_factory=lambda: uuid.uuid4().hex)
    _started: float = field(default_factory=lambda: time.monotonic())
    _resumed: float = 0.0  # when the last work of earlier runs was counted
    _published: float = 0.0
    _printed: float = 0.0

    def advance(self, count: int, *, reused: bool = False) -> None:
        """Add `count` finished items."""
        self.done += count
        if reused:
            self.reused += count
            if self.reused == self.done:
                self._resumed = self.elapsed
        elapsed = self.elapsed
        if elapsed - self._published >= PUBLISH_SECONDS:
            self.publish()
        if _rewritable():
            if elapsed >= max(QUIET_SECONDS, self._printed + REFRESH_SECONDS):
                self._print(self.line()[: _width()], end="\r")
        elif self.done != self.total and elapsed >= self._next_log_line:
            self._print(self.line(), end="\n")

    def close(self, *, finished: bool) -> None:
        """Show the last state. A stage that `finished` early, by converging, is complete."""
        if finished:
            self.total = self.done
        if self.done:
            self.publish()
        if self._printed or (self.done and self.elapsed >= QUIET_SECONDS):
            self._print(self.line(), end="\n")

    def publish(self) -> None:
        """Send the present state to the dashboard."""
        self._published = self.elapsed
        client = current_client()
        if client is not None and client.status == "running":
            state = {"id": self._id, "name": self.name, "done": self.done, "total": self.total}
            client.log_event(TOPIC, state | {"status": self.status(), "figures": self.figures})

    @property
    def elapsed(self) -> float:
        """Seconds since the stage began."""
        return time.monotonic() - self._started

    @property
    def _next_log_line(self) -> float:
        return self._printed + LOG_SECONDS if self._printed else 5 * QUIET_SECONDS

    def line(self) -> str:
        """Return the stage's name and status."""
        return f"{self.name}: {self.status()}"

    def status(self) -> str:
        """Return, for example, ``120/400 images, 31.5/s, 0:09 left, boxes 57``."""
        count = f"{self.done:,}/{self.total:,}" if self.total >= self.done else f"{self.done:,}"
        words = [f"{count} {self.noun}"]
        if self.reused:
            words[0] += f" ({self.reused:,} done before)"
        if self.done > self.reused:
            rate = (self.done - self.reused) / max(self.elapsed - self._resumed, 1e-6)
            words.append(f"{_number(rate)}/s" if rate >= 1 else f"{_number(60 * rate)}/min")
            if self.done < self.total:
                words.append(f"{clock((self.total - self.done) / rate)} left")
            else:
                words.append(f"in {clock(self.elapsed)}")
        words += [f"{key.replace('_', ' ')} {_number(x)}" for key, x in self.figures.items()]
        return ", ".join(words)

    def _print(self, line: str, end: str) -> None:
        self._printed = self.elapsed
        sys.stderr.write((line.ljust(_width()) if _rewritable() else line) + end)
        sys.stderr.flush()


def clock(seconds: float) -> str:
    """Return `seconds` as ``m:ss`` or ``h:mm:ss``."""
    minutes, second = divmod(round(seconds), 60)
    hour, minute = divmod(minutes, 60)
    return f"{hour}:{minute:02}:{second:02}" if hour else f"{minute}:{second:02}"


def _number(value: float) -> str:
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"


def _rewritable() -> bool:
    """Terminals and notebooks redraw a line after a carriage return; log files do not."""
    return sys.stderr.isatty() or type(sys.stderr).__module__.startswith("ipykernel")


def _width() -> int:
    return shutil.get_terminal_size((110, 24)).columns - 1
