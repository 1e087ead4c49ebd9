"""Asking a batch system what has become of its jobs, and why."""

import getpass
import re
import shlex
import subprocess
from contextlib import suppress
from dataclasses import dataclass

COMMAND_SECONDS = 60  # for the queue to answer

_ID = re.compile(r"(?<!\S)\d+(?:\.\d+\b(?!\.))?")
_FOLD = "\n\t"  # by which PBS breaks long lines, even inside a word
_NEVER = "(?!)"


class NoAnswer(Exception):
    """A queue's command failed. The message says how."""


@dataclass(frozen=True)
class Queue:
    """A batch system's commands, and the patterns of what they print.

    Attributes
    ----------
    listing, state
        The command that lists the user's jobs, and where a job's line has its state.
    held, failed
        The states in which a job stays until someone releases it, and those in which it never runs.
    details, reason
        The command that describes one job, and where that has the reason for its state.
    """

    listing: str
    state: str
    held: str = _NEVER
    failed: str = _NEVER
    details: str = ""
    reason: str = ""

    def states(self) -> dict[str, str]:
        """Return the state of each of the user's jobs by id, or its line if that is unfamiliar."""
        states: dict[str, str] = {}
        for line in _ask(self.listing, user=getpass.getuser()).splitlines():
            if job := _ID.match(line.lstrip()):
                state = re.match(self.state, line)
                states[job[0]] = " ".join((state[1] if state else line).split())
            else:  # sites alter what their queues print
                states = dict.fromkeys(_ID.findall(line), "listed") | states
        return states

    def explain(self, job: str, state: str) -> str:
        """Return a job's `state`, with the queue's own reason for it if it gives one."""
        with suppress(NoAnswer):
            if self.details and (reason := re.search(self.reason, _ask(self.details, job=job))):
                return f"{state} ({' '.join(reason[1].replace(_FOLD, '').split())})"
        return state


QUEUES = {
    "slurm": Queue(
        "squeue --all --noheader '--format=%i %T (%r)' --user={user}",
        r"\S+ (.*?)(?: \(None\))?$",
        held=r"PENDING \((JobH[eo]ld\w+|.*[ _]held([ _]state)?)\)|(SPECIAL_EXIT|\w+_HOLD).*",
        failed=r"PENDING \((PartitionTimeLimit|DependencyNeverSatisfied|BadConstraints"
        r"|Invalid(Account|QOS)|\w*Max\w*PerJob(Limit)?)\)",
    ),
    "pbs": Queue(
        "qstat -u {user}",
        r".*\s([A-Z])\s+\S+\s*$",
        held="H",
        failed="[CF]",
        details="qstat -f {job}",
        reason=r"comment = (.+(?:\n\t.+)*)",
    ),
    "sge": Queue(
        "qstat -u {user}",
        r".*\s(\w+)\s+\d+[/-]\d+[/-]\d+\s",
        held="h.*w",
        failed="E.*",
        details="qstat -j {job}",
        reason=r"(?:error reason\s+\d+|scheduling info):\s+(?:\S+ \S+ \[\d+:\d+\]: )?(.+)",
    ),
    "lsf": Queue(
        "bjobs -u {user}",
        r"\s*\S+\s+\S+\s+([A-Z]+)\s",
        held="[PU]SUSP",
        failed="EXIT|DONE|ZOMBI",
        details="bjobs -p {job}",
        reason=r"\n +(.+);",
    ),
    "htcondor": Queue(
        "condor_q -nobatch {user}",
        r".*\+\d\d:\d\d:\d\d\s+(\S)\s",
        held="H",
        failed="[CX]",
        details="condor_q {job} -autoformat HoldReason",
        reason=r"\A(?!undefined)(.+)",
    ),
    "moab": Queue("showq -u {user}", r"\s*\S+\s+\S+\s+([A-Za-z]+)\s", held=".*Hold"),
    "oar": Queue("oarstat -u {user}", _NEVER),
}


def _ask(command: str, **values: str) -> str:
    words = [word.format(**values) for word in shlex.split(command)]
    try:
        answer = subprocess.run(
            words, capture_output=True, text=True, errors="replace", timeout=COMMAND_SECONDS
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        raise NoAnswer(f"'{words[0]}' fails: {error}") from error
    if answer.returncode and "No unfinished job" not in answer.stderr:  # LSF's empty list
        cause = " ".join(answer.stderr.split()) or f"status {answer.returncode}"
        raise NoAnswer(f"'{words[0]}' fails: {cause}")
    return answer.stdout
