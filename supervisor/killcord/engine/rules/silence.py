"""Warns when a coding client's hooks and its model traffic do not both arrive: half its bounds guard nothing."""

from collections.abc import Sequence

from killcord.config.schema import Config
from killcord.engine.records import Act, Step
from killcord.engine.rules import Rule
from killcord.engine.state import Run, State
from killcord.engine.verdicts import Breach

# Tools that only these clients have, and for which they fire a hook. An edit that does not fit its file fires none.
_HOOKED_SHELLS = ("Bash", "exec_command", "shell_command", "run_shell_command")
_HOOKED = (*_HOOKED_SHELLS, "Read", "Glob", "Grep")
_MISSED_IN_A_ROW = 3  # A call that the client rejects as malformed fires no hook.

_NO_HOOKS = (
    "tool calls are NOT checked before they run, or held for approval: model traffic shows some that no hook "
    "reported. They are still counted afterwards. Turn the client's hooks on; for Gemini CLI, run `killcord hook "
    "install gemini`. In a wrapper script, start the client with `killcord hook exec -- CLIENT`."
)
_NO_TRAFFIC = (
    "turns, tokens and dollars are NOT counted: hooks report tool calls, but no model call has come through the "
    "proxy. It is off, or the client has a base URL or a sign-in that killcord could not reroute. Stop the agent "
    "with `killcord trip`, or bound it with --max-actions or --max-time next time."
)


class Silence(Rule):
    """A call that two sources report reaches the rules once, so one from the proxy is one that no hook saw."""

    def __init__(self, config: Config, state: State) -> None:
        super().__init__(config, state)
        self._needs_traffic = config.bounds_model_calls
        self._missed = 0

    def judge_step(self, step: Step, run: Run, now: float) -> Sequence[Breach]:
        if step.source == "hook" and self._needs_traffic and not self.state.fed.get("turns"):
            return [Breach("silence:proxy", _NO_TRAFFIC, "warn")]
        if step.source == "proxy" and self.config.hooks and type(step) is Act:
            if self.state.fed.get("hook"):
                is_silent = step.kind in _HOOKED_SHELLS and self._missed + 1 >= _MISSED_IN_A_ROW
            else:
                is_silent = step.kind in _HOOKED
            if is_silent:
                return [Breach("silence:hooks", _NO_HOOKS, "warn")]
        return ()

    def note_step(self, step: Step, run: Run) -> None:
        if step.source:
            self._missed = 0 if step.source == "hook" else self._missed + (step.kind in _HOOKED_SHELLS)
