"""OpenTelemetry: a trace for each run and a span for each step, under the GenAI conventions."""

import socket
import time
from collections.abc import Iterable, Iterator
from functools import lru_cache
from itertools import islice

from genai_prices.data_snapshot import get_snapshot
from msgspec import Struct
from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import ReadableSpan
from opentelemetry.sdk.trace.export import SpanExportResult
from opentelemetry.sdk.util.instrumentation import InstrumentationScope
from opentelemetry.trace import SpanContext, SpanKind, Status, StatusCode, TraceFlags

from killcord.engine.records import Act, Begin, Done, End, Record, Refused, Turn
from killcord.errors import KillcordError
from killcord.insight.bookmark import Bookmark
from killcord.insight.steps import outcome_of
from killcord.text import digest, plain

_SPANS_A_REQUEST = 512  # The SDK's own default, which receivers are sized for.
_MOST_OPEN_STEPS = 10_000
_RESULT_AWAITED_S = 900.0  # `done` is optional, so a step that has had none for this long is sent with no duration.
_PROVIDER_NAMES = {"google": "gcp.gen_ai", "mistral": "mistral_ai", "x-ai": "x_ai"}
_SCOPE = InstrumentationScope("killcord")

_Attributes = dict[str, str | int | float | bool | None]


@lru_cache(1024)
def _provider(model: str) -> str:
    """The journal does not say who served a call, and the conventions require it. This is the model's maker."""
    try:
        maker = get_snapshot().find_provider(model.rpartition("/")[2], None, None).id
    except LookupError:
        return "unknown"
    return _PROVIDER_NAMES.get(maker, maker)


class UnreachableError(KillcordError):
    """The receiver did not take the spans. They are sent again next time."""


class Unsent(Struct):
    """A span can be sent only when it has ended."""

    origin: str = ""  # With a run's id it makes the trace's, so a span that is sent twice is the same span.
    runs: dict[str, Begin] = {}
    steps: dict[int, Act | Turn] = {}


class Traces:
    def __init__(self, journal: str, agent: str, endpoint: str, *, content: bool, afresh: bool) -> None:
        self.agent, self.content = agent, content
        self._exporter = OTLPSpanExporter(endpoint)
        self._bookmark = Bookmark(journal, f"otel {endpoint}", Unsent, afresh=afresh)
        found = Resource.create()  # It reads OTEL_SERVICE_NAME and OTEL_RESOURCE_ATTRIBUTES.
        is_named = not str(found.attributes["service.name"]).startswith("unknown_service")
        ours = Resource({"host.name": socket.gethostname()}).merge(found)
        self._resource = ours if is_named else ours.merge(Resource({"service.name": agent}))

    def send(self) -> int:
        """Sends what is new, and returns the number of spans. After an error, make a new Traces."""
        sent = 0
        for batch in self._bookmark.batches():
            self._bookmark.memory.origin = self._bookmark.memory.origin or f"{self.agent} {batch[0].at}"
            sent += self._send(span for record in batch for span in self._spans(record))
        oldest = next(iter(self._bookmark.memory.steps.values()), None)
        if oldest and oldest.at < time.time() - _RESULT_AWAITED_S:
            sent += self._send(self._give_up(time.time()))
        return sent

    def _send(self, spans: Iterator[ReadableSpan]) -> int:
        sent = 0
        while chunk := list(islice(spans, _SPANS_A_REQUEST)):
            if self._exporter.export(chunk) is not SpanExportResult.SUCCESS:
                raise UnreachableError(
                    "the OTLP receiver did not take the spans. Check that --endpoint is its HTTP port (often 4318), "
                    "and any OTEL_EXPORTER_OTLP_HEADERS. Nothing is lost: they are sent next time."
                )
            sent += len(chunk)
        self._bookmark.save()
        return sent

    def _spans(self, record: Record) -> Iterable[ReadableSpan]:
        unsent = self._bookmark.memory
        if isinstance(record, Act | Turn):
            unsent.steps[record.n] = record
            return self._give_up(record.at)
        if isinstance(record, Done) and record.run:
            return [self._step(unsent.steps.pop(record.id, None), record)]
        if isinstance(record, Refused):
            details: _Attributes = {"killcord.verdict": record.verdict, "killcord.rule": record.rule}
            return [self._call(record, record.op == "turn", record.at, record.at, "refused", record.reason, details)]
        if isinstance(record, Begin):
            unsent.runs[record.run] = record
        elif isinstance(record, End):
            return self._run(record)
        return ()

    def _give_up(self, now: float) -> Iterator[ReadableSpan]:
        steps = self._bookmark.memory.steps
        while steps and (len(steps) > _MOST_OPEN_STEPS or steps[next(iter(steps))].at < now - _RESULT_AWAITED_S):
            yield self._resultless(steps.pop(next(iter(steps))))

    def _resultless(self, step: Act | Turn) -> ReadableSpan:
        return self._call(step, isinstance(step, Turn), step.at, step.at, None, None, {"killcord.verdict": "allow"})

    def _step(self, step: Act | Turn | None, done: Done) -> ReadableSpan:
        details: _Attributes = {
            "killcord.verdict": "allow",
            "killcord.outcome": outcome_of(done),
            "gen_ai.response.model": done.model,
            "gen_ai.usage.input_tokens": done.input_tokens or None,
            "gen_ai.usage.output_tokens": done.output_tokens or None,
            "killcord.tokens": done.tokens or None,
            "gen_ai.usage.cost": None if done.usd is None else float(done.usd),  # Common, though not yet a convention.
            "gen_ai.tool.call.result": done.preview if self.content and not done.turn else None,
        }
        error = "_OTHER" if done.error else None
        return self._call(step or done, done.turn, done.at - done.seconds, done.at, error, None, details)

    def _call(
        self,
        record: Act | Turn | Refused | Done,
        is_turn: bool,
        start: float,
        end: float,
        error: str | None,
        why: str | None,
        details: _Attributes,
    ) -> ReadableSpan:
        operation, subject = ("chat", "gen_ai.request.model") if is_turn else ("execute_tool", "gen_ai.tool.name")
        details |= {"gen_ai.operation.name": operation, subject: record.kind, "killcord.step": record.n}
        if is_turn:
            details["gen_ai.provider.name"] = _provider(record.kind or str(details.get("gen_ai.response.model", "")))
        if self.content and not is_turn and not isinstance(record, Done):
            details["gen_ai.tool.call.arguments"] = record.preview
        kind = SpanKind.CLIENT if is_turn else SpanKind.INTERNAL
        return self._span(f"{operation} {record.kind}", record, kind, (start, end), error, why, details)

    def _run(self, end: End) -> Iterator[ReadableSpan]:
        unsent, report = self._bookmark.memory, end.report
        # A model call's bill may still come, after the run has ended.
        for step in [it for it in unsent.steps.values() if it.run == end.run and not it.reserve_tokens]:
            yield self._resultless(unsent.steps.pop(step.n))
        begin = unsent.runs.pop(end.run, None)
        if report:
            details: _Attributes = {
                "gen_ai.operation.name": "invoke_agent",
                "killcord.run.name": report.name,
                "killcord.outcome": report.outcome,
                "killcord.rule": report.rule,
                "killcord.actions": report.actions,
                "killcord.turns": report.turns,
                "killcord.run.tokens": report.tokens,
                "killcord.run.usd": float(report.usd),
            }
            error = None if report.outcome == "finished" else report.outcome
            times = begin.at if begin else end.at - report.seconds, end.at
            yield self._span(f"invoke_agent {self.agent}", end, SpanKind.INTERNAL, times, error, report.reason, details)

    def _span(
        self,
        name: str,
        record: Act | Turn | Refused | Done | End,
        kind: SpanKind,
        times: tuple[float, float],
        error: str | None,
        why: str | None,
        details: _Attributes,
    ) -> ReadableSpan:
        trace = int(digest(f"{self._bookmark.memory.origin} {record.run}".encode()), 16)
        root, own = (SpanContext(trace, trace >> 64 ^ n, False, TraceFlags(TraceFlags.SAMPLED)) for n in (0, record.n))
        details |= {"gen_ai.agent.name": self.agent, "killcord.run": record.run, "killcord.lane": record.lane}
        details["error.type"] = error
        return ReadableSpan(
            plain(name.strip()),
            context=root if isinstance(record, End) else own,
            parent=None if isinstance(record, End) else root,
            resource=self._resource,
            attributes={key: value for key, value in details.items() if value is not None and value != ""},
            kind=kind,
            status=Status(StatusCode.ERROR, why if self.content else None) if error else Status(),
            start_time=round(min(times) * 1e9),
            end_time=round(times[1] * 1e9),
            instrumentation_scope=_SCOPE,
        )
