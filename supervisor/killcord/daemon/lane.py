"""One command under the supervisor: when it may start, and what follows when it exits."""

from __future__ import annotations

import os
import signal
import time
from typing import TYPE_CHECKING

from killcord.daemon.launch import Launch
from killcord.engine.records import Begin, Outcome
from killcord.engine.verdicts import Begun, Breach, Hold, Terms
from killcord.errors import EXIT_LOCKED
from killcord.loop import Timer
from killcord.process import guardian, leftovers
from killcord.process.anchors import Anchors
from killcord.process.child import Child
from killcord.process.streams import Streams
from killcord.process.tree import MARKER, is_exact, make_cgroup, remove_cgroup
from killcord.process.walls import guard_memory
from killcord.text import plain
from killcord.units import span

if TYPE_CHECKING:
    from killcord.daemon.supervisor import Supervisor
    from killcord.process.spawn import Spec

_BACK_OFF_S = (0.1, 20.0)
_HEALTHY_AFTER_S = 60.0


class Lane:
    def __init__(self, supervisor: Supervisor, name: str, launch: Launch) -> None:
        self.supervisor, self.name, self.launch = supervisor, name, launch
        self.ledger, self.loop = supervisor.ledger, supervisor.loop
        self.label = f"lane {name}" if name else "the agent"
        self.child: Child | None = None
        self.streams: Streams | None = None
        self.noted: leftovers.RunningTree | None = None
        self.wanted = True  # It should be started, once nothing stands in the way.
        self.status = 0
        self.run = ""
        self._begun_at = 0  # The number of the record that began that run.
        self._resting = self._blind = False
        self._crashed = False
        self._not_before = self._started_at = self._back_off = 0.0
        self._grace: Timer | None = None
        self._anchors = Anchors(())

    def start_if_allowed(self) -> None:
        if self.child or not self.wanted or time.monotonic() < self._not_before:
            return
        engine, now = self.ledger.engine, self.ledger.now()
        verdict: object = None
        if self._crashed:
            self._crashed = False
            verdict = engine.crash(self.name, self.status, now)
        verdict = verdict or engine.begin(Begin(name=self.name, lane=self.name, process=True), Terms(), now)
        if isinstance(verdict, Breach):
            self.supervisor.breaker.halt(verdict)
        elif isinstance(verdict, Hold):
            console = self.supervisor.console
            text = console.wait_words(f"the start of {self.label}", verdict.rule, verdict.until)
            engine.notice(f"{verdict.rule}:start", text, now)
            self.supervisor.commit()
            console.remind(f"{verdict.rule}:start", text)
        elif isinstance(verdict, Begun):
            self.run, self._begun_at = verdict.run, engine.state.n
            if self.supervisor.commit():
                self._spawn()
            else:
                engine.end(self.run, "interrupted", now)

    def start_afresh(self) -> None:
        self.wanted, self._crashed, self._not_before, self._back_off = True, False, 0.0, 0.0

    def kill(self) -> None:
        if self.child:
            self.supervisor.doomed.add(self.name)
            self.child.kill()

    def kill_after(self, seconds: float) -> None:
        if self.child and not self._grace:
            self._grace = self.loop.call_later(seconds, self.kill)

    def rest(self, grace_s: float) -> None:
        """Stops the agent for quiet hours. It is no crash, and it starts again after them."""
        if self.child and not self._resting:
            self._resting = True
            self.child.order(guardian.TO_GROUP + signal.SIGTERM)
            self.kill_after(grace_s)

    def tick(self) -> None:
        if self.child and self.streams:
            self.child.tick()
            self._check_code()
            if self.supervisor.server.is_deaf():
                reason = "the supervisor ran out of file descriptors, so it could not hear the agent"
                self.supervisor.breaker.halt(Breach("supervisor:descriptors", reason, run=self.run))
            if any(relay.is_cut for relay in self.streams.relays) and not self.supervisor.is_stopping:
                self.supervisor.console.say(f"stopping {self.label}: with its output closed, a lockout would go unseen")
                self.supervisor.jobs.on_signal(signal.SIGTERM)
            self.streams.attach()
            # It would block on its full pipe anyway, but not before it had acted on a lockout that we cannot see.
            if (blind := self.streams.is_blind()) != self._blind:
                self.child.order(guardian.FREEZE if blind else guardian.THAW)
                self._blind = blind
                self.streams.drain()

    def _check_code(self) -> None:
        if moved := self._anchors.moved():
            reason = f"{moved[0]}, which holds killcord's own code, was moved. Check that it is back as it was"
            self.supervisor.breaker.halt(Breach("tamper:code", reason, run=self.run))

    def _spawn(self) -> None:
        supervisor, token = self.supervisor, os.urandom(8).hex()
        self.noted = leftovers.RunningTree(token, make_cgroup(token) if is_exact() else "")
        supervisor.doomed.discard(self.name)
        self._resting = self._blind = False
        self._started_at = time.monotonic()
        supervisor.before_start()
        if self.ledger.engine.state.locked:
            remove_cgroup(self.noted.cgroup)
            self.ledger.engine.end(self.run, "tripped", self.ledger.now())
            self.noted = None
            return supervisor.after_exit()
        jobs, isolation = supervisor.jobs, self.launch.isolation
        self._anchors = Anchors(isolation.code)
        self.streams = streams = Streams(
            self.loop,
            supervisor.outlets,
            jobs.terminal,
            supervisor.lookout.for_output(self),
            sealed=isolation.is_sealed,
            foreground=not supervisor.service,  # Ctrl-C must end a service, not merely crash its agent.
        )
        spec: Spec = {
            "argv": self.launch.argv,
            "env": self.launch.env | {MARKER: token},
            "cwd": self.launch.cwd,
            "token": token,
            "brand": leftovers.brand_of(self.ledger.folder),
            "cgroup": self.noted.cgroup,
            "exact": is_exact(),
            "ignored_signals": jobs.ignored_signals,
            "open_files": supervisor.open_files,
            "owns_terminal": streams.owns_terminal,
            "foreground": streams.interactive,
            "own_session": streams.owns_terminal or isolation.is_sealed,
            "walls": isolation.walls(self.ledger.engine.config),
            "state_dir": self.ledger.folder.path,
            "resume": self.ledger.folder.command("resume"),
        }
        guard_memory(spec["walls"])
        supervisor.console.announce(spec)
        self.child = Child(self.loop, spec, streams.for_agent, self)
        streams.hand_over()
        return self.child.release()

    def on_started(self, failure: str) -> None:
        assert self.child and self.streams and self.noted
        if failure:
            return self.supervisor.console.say(plain(failure))
        if self.streams.interactive and not self.streams.owns_terminal and self.streams.terminal:
            self.streams.terminal.lend(self.child.pid)
        if born := leftovers.birth(self.child.pid):
            self.noted.births[self.child.pid] = born
        return self.supervisor.after_start()

    def on_stopped(self, number: int) -> None:
        self.supervisor.jobs.on_agent_stopped(self, number)

    def on_guardian_lost(self, fault: str) -> None:
        self.supervisor.breaker.halt(Breach(f"supervisor:guardian {fault}", f"the guardian {fault}", run=self.run))

    def on_gone(self, status: int, survivors: list[str]) -> None:
        """Every process of the tree is dead, but for `survivors`."""
        assert self.child and self.streams
        supervisor = self.supervisor
        was_killed = self.name in supervisor.doomed or status > 128
        self.streams.drain()
        if was_killed and self.streams.interactive and self.streams.terminal:
            supervisor.console.reset_screen()
        self.streams.close(restore=was_killed)
        self._check_code()
        self._anchors.put_back()
        self._anchors.close()
        self._last_look(survivors)
        if supervisor.service and supervisor.jobs.terminal and status == 128 + signal.SIGINT:
            supervisor.stop(signal.SIGINT)  # It had taken the terminal, and with it the Ctrl-C.
        engine, now = self.ledger.engine, self.ledger.now()
        outcome: Outcome = "failed" if status else "finished"
        if engine.state.locked:
            outcome = "tripped"
        elif self._resting or supervisor.is_stopping:
            outcome = "interrupted"
        was_stopped = engine.end(self.run, outcome, now, status).outcome == "stopped"
        supervisor.console.tell_cut_off(self.name, after=self._begun_at)
        self.status = EXIT_LOCKED if was_stopped else status
        if not (self._resting or engine.state.locked):
            self._plan_restart()
        if self._grace:
            self._grace.cancel()
        self.child.dismiss()
        self.child = self.streams = self.noted = self._grace = None
        supervisor.after_exit()

    def _last_look(self, survivors: list[str]) -> None:
        """Its final words, or deeds, may yet trip."""
        supervisor = self.supervisor
        supervisor.server.catch_up(self.name)
        supervisor.lookout.poll(to_the_end=True)
        supervisor.breaker.look()
        if survivors:
            supervisor.breaker.on_survivors(survivors)

    def _plan_restart(self) -> None:
        supervisor = self.supervisor
        policy = self.ledger.engine.config.restart if supervisor.service and not supervisor.is_stopping else "never"
        self.wanted = self._crashed = policy == "always" or (policy == "on-failure" and self.status != 0)
        if self.wanted:
            shortest, longest = _BACK_OFF_S
            was_healthy = time.monotonic() - self._started_at >= _HEALTHY_AFTER_S
            self._back_off = shortest if was_healthy else min(max(2 * self._back_off, shortest), longest)
            self._not_before = time.monotonic() + self._back_off
            self.loop.call_later(self._back_off, supervisor.advance)
            supervisor.console.say(
                f"{self.label} exited with status {self.status}; restarting in {span(self._back_off)}"
            )
        elif supervisor.service and not supervisor.is_stopping:
            supervisor.console.say(f"{self.label} exited with status {self.status} and stays down (restart = {policy})")
