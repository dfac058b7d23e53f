"""Puts the console's own names in the place of the commands and flags that a message names."""

import re

# In this order, since a later one also matches an earlier one's command.
_BUTTONS = {
    r"task resend \S+ --accept-changes": "Resend as the source is now",
    r"task resend \S+ --refill \S+": "Refill a sink",
    r"task resend \S+": "Resend",
    r"task skip [^`]*": "Skip the block",
    r"task set-serial[^`]*": "Set serial",
    **{rf"task {word} \S+": word.capitalize() for word in ("start", "pause", "resume", "abort", "adopt")},
    r"batch retry [^`]*--accept-changes": "Retry with a changed file",
    r"batch retry \S+": "Retry",
    r"batch cancel[^`]*": "Cancel",
    r"backfill \S+ --cancel": "Cancel the backfill",
    r"backfill[^`]*": "Backfill",
    r"verify \S+ --repair": "Repair",
    r"verify[^`]*": "Verify",
}
_PAGES = {r"dead-letters[^`]*": "Dead letters", r"batch list[^`]*": "Jobs", "audit": "Audit", "status": "Services"}
_PHRASES = {
    "A retry with --accept-changes": "“Retry with a changed file”",
    "a retry with --accept-changes": "“Retry with a changed file”",
    "retry with --accept-changes": "press “Retry with a changed file”",
    "Replay it without --from-source": "Press “Replay”",
    "Leave --where out, or name a --table": "Leave “Rows” empty, or name a “Table”",
}
_FIELDS = {
    "source-file": "Source file", "target-file": "Target file", "date": "Business day", "param": "Parameters",
    "pre-param": "Parameters", "post-param": "Parameters", "where": "Rows", "from-source": "Replay from the source",
}  # fmt: skip
_ACTIONS = {
    "batch run": "Run a job", "batch retry": "Retry", "batch cancel": "Cancel", "skip": "Skip the block",
    "dead-letters replay": "Replay", "dead-letters discard": "Discard",
    "backfill cancel": "Cancel the backfill", "repair cancel": "Cancel the repair",
}  # fmt: skip


def in_console_words(text: str) -> str:
    text = re.sub(r"`ismstream task set-serial \S+ (-?\d+)`", r"\g<0> with \1", text)
    for command, label in _BUTTONS.items():
        for run, press in (("Run", "Press"), ("run", "press")):
            text = re.sub(rf"\b{run} `ismstream {command}`", f"{press} “{label}”", text)
        text = re.sub(f"`ismstream {command}`", f"“{label}”", text)
    for command, label in _PAGES.items():
        text = re.sub(f"`ismstream {command}`", f"the page {label}", text)
    for phrase, words in _PHRASES.items():
        text = text.replace(phrase, words)
    return re.sub(
        rf"(?<![\w`-])--({'|'.join(_FIELDS)})\b(?![^`]*`[^`]*$)", lambda found: f"“{_FIELDS[found[1]]}”", text
    )


def button_of(action: str) -> str:
    """For an action in the audit trail."""
    return _ACTIONS.get(action) or action.replace("-", " ").capitalize()
