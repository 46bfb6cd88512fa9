"""OpenTelemetry and Sentry, with their own SDKs. Each is set up once in a process."""

import textwrap

import pytest

pytestmark = pytest.mark.only("sqlite")

PRELUDE = """
import asyncio, contextlib, sys
from opentelemetry import context, propagate, trace
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
from sqlalchemy import text
from looper import *
import looper.asyncio, looper.testing

url, sink, provider = sys.argv[1], InMemorySpanExporter(), TracerProvider()
provider.add_span_processor(SimpleSpanProcessor(sink))
tracer = provider.get_tracer("app")

def consumed():
    spans = [s for s in sink.get_finished_spans() if s.kind is trace.SpanKind.CONSUMER]
    return sorted(spans, key=lambda span: span.attributes.get("messaging.message.id", ""))
"""
WAYS = {
    "threads": "Worker(url, 'mailings', deliver=deliver).drain()",
    "async": """
        async def later(row):
            await asyncio.sleep(0)
            deliver(row)
        Worker(url, 'mailings', deliver=later, concurrency=3).drain()
    """,
    "testing": "looper.testing.drain(Worker(url, 'mailings', deliver=deliver), raise_errors=False)",
    "helper": """
        for claim in next_for_delivery(url, 'mailings', limit=9):
            with contextlib.suppress(ValueError), claim as row:
                deliver(row)
    """,
    "async helper": """
        async def main():
            async for claim in await looper.asyncio.next_for_delivery(url, 'mailings', limit=9):
                with contextlib.suppress(ValueError):
                    async with claim as row:
                        deliver(row)
                assert not trace.get_current_span().is_recording()
        asyncio.run(main())
    """,
}


@pytest.fixture
def script(db, spawn):
    return lambda *parts: spawn(PRELUDE + "".join(map(textwrap.dedent, parts)), db.url).ends()


@pytest.mark.parametrize("way", WAYS)
def test_each_delivery_is_a_span_with_its_outcome_and_none_of_the_row(db, script, way):
    db.add(4, body="private")
    before = """
        trace.set_tracer_provider(provider)
        def deliver(row):
            tracer.start_span(f"inner {row.id}").end()
            if error := {2: ValueError(row.body), 3: Postpone(60), 4: GiveUp(row.body)}.get(row.id):
                raise error
    """
    after = """
        spans = consumed()
        assert dict(spans[0].attributes) == {
            "messaging.system": "looper",
            "messaging.operation.name": "process",
            "messaging.operation.type": "process",
            "messaging.destination.name": "mailings",
            "messaging.message.id": "1",
            "looper.attempt": 1,
            "looper.outcome": "delivered",
        }
        ends = [(s.attributes["looper.outcome"], s.attributes.get("error.type")) for s in spans]
        assert ends[1:] == [
            ("failed", "ValueError"), ("postponed", None), ("parked", "looper.errors.GiveUp")
        ], ends
        assert [span.status.is_ok for span in spans] == [True, False, True, False]
        parents = {s.name: s.parent and s.parent.span_id for s in sink.get_finished_spans()}
        assert [parents[f"inner {n}"] for n in (1, 2, 3, 4)] == [s.context.span_id for s in spans]
        assert {(span.name, span.parent) for span in spans} == {("process mailings", None)}
        assert not any("private" in span.to_json() for span in spans)
    """
    script(before, WAYS[way], after)


def test_a_commit_that_fails_shows_in_the_span_and_a_batch_has_one(db, script):
    db.add(3)
    db.execute(
        "CREATE TRIGGER no BEFORE UPDATE ON mailings WHEN new.id = 1 "
        "BEGIN SELECT RAISE(ABORT, 'no'); END"
    )
    script("""
        class Late(Worker):
            def on_start(self):
                trace.set_tracer_provider(provider)
            def deliver(self, row):
                current_claim().session.execute(text("SELECT 1"))
        Late(url, Outbox("mailings", where="id = 1")).drain()
        Worker(url, "mailings", deliver_batch=id, batch_size=5).drain()
        batch, refused = consumed()
        assert refused.attributes["looper.outcome"] == "parked" and not refused.status.is_ok
        assert batch.attributes["messaging.batch.message_count"] == 2
    """)


def test_a_task_links_to_its_producer_and_a_context_can_choose_the_parent(db, script):
    db.add(body=f"00-{7:032x}-{9:016x}-01")
    script("""
        trace.set_tracer_provider(provider)

        @task
        def work(): ...

        with tracer.start_as_current_span("request") as request:
            offload(url, work)
            offload_many(url, work, [()])
        offload(url, work)
        TaskWorker(url).drain()
        links = [[link.context.span_id for link in span.links] for span in consumed()]
        assert links == [[request.context.span_id]] * 2 + [[]]
        assert consumed()[0].attributes["looper.task"].endswith(".work")

        @contextlib.contextmanager
        def in_the_rows_trace():
            token = context.attach(propagate.extract({"traceparent": current_claim().row.body}))
            try:
                yield
            finally:
                context.detach(token)

        sink.clear()
        Worker(url, "mailings", deliver=id, context=in_the_rows_trace).drain()
        assert [(span.context.trace_id, span.parent.span_id) for span in consumed()] == [(7, 9)]
    """)


def test_it_is_never_imported_for_an_application_that_does_not_use_it(db, spawn):
    db.add()
    code = """
        import sys, looper
        looper.Worker(sys.argv[1], "mailings", deliver=id).drain()
        looper.offload(sys.argv[1], looper.task(name="a")(lambda: None))
        assert "opentelemetry" not in sys.modules
    """
    spawn(code, db.url).ends()


@pytest.mark.parametrize("way", ["threads", "async"])
@pytest.mark.parametrize("integrations", ["[]", "[LoggingIntegration(event_level=40)]"])
def test_sentry_gets_one_event_for_a_failure(db, script, way, integrations):
    db.add(2, body="private")
    before = f"""
        import sentry_sdk
        from sentry_sdk.integrations.logging import LoggingIntegration
        events = []

        class ToList(sentry_sdk.transport.Transport):
            def capture_envelope(self, envelope):
                events.extend(filter(None, [envelope.get_event()]))

        sentry_sdk.init("http://key@127.0.0.1/1", transport=ToList, integrations={integrations})
        trace.set_tracer_provider(provider)
        def deliver(row):
            raise Postpone(60) if row.id == 1 else ValueError("no route")
    """
    after = """
        (event,) = events
        (exception,) = event["exception"]["values"]
        assert (exception["type"], exception["value"]) == ("ValueError", "no route")
        assert exception["stacktrace"]["frames"][-1]["function"] == "deliver"
        assert "priv" + "ate" not in str(event)
    """
    script(before, WAYS[way], after)
