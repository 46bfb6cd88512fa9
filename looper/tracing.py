"""OpenTelemetry spans, where the application has set it up. Looper never imports it first."""

import contextlib
import sys
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator


def is_set_up() -> bool:
    if (trace := sys.modules.get("opentelemetry.trace")) is None:
        return False
    idle = (trace.ProxyTracerProvider, trace.NoOpTracerProvider)
    return not isinstance(trace.get_tracer_provider(), idle)


def producer() -> dict[str, str]:
    """The current span, if any, as W3C headers. Baggage is left out, as it may be personal."""
    headers: dict[str, str] = {}
    if "opentelemetry.trace" in sys.modules:
        _propagator().inject(headers)
    return headers


class ConsumerSpan:
    """The span of one delivery. It outlasts the handler, until the outcome is known."""

    def __init__(
        self, table: str, attributes: Mapping[str, str | int], producer: Mapping[str, str]
    ) -> None:
        from opentelemetry import trace

        linked = trace.get_current_span(_propagator().extract(producer)).get_span_context()
        self._span = trace.get_tracer("looper").start_span(
            f"process {table}",
            kind=trace.SpanKind.CONSUMER,
            attributes={
                "messaging.system": "looper",
                "messaging.operation.name": "process",
                "messaging.operation.type": "process",
                "messaging.destination.name": table,
                **attributes,
            },
            links=[trace.Link(linked)] if linked.is_valid else [],
        )

    @contextlib.contextmanager
    def as_current(self) -> Iterator[None]:
        from opentelemetry import trace

        with trace.use_span(self._span, record_exception=False, set_status_on_exception=False):
            yield

    def end(self, outcome: str, error: BaseException | None = None) -> None:
        """Only the error's type is kept, since its message may quote the row."""
        from opentelemetry import trace

        self._span.set_attribute("looper.outcome", str(outcome))
        if error is not None:
            kind = type(error)
            name = f"{kind.__module__}.{kind.__qualname__}".removeprefix("builtins.")
            self._span.set_attribute("error.type", name)
            self._span.set_status(trace.StatusCode.ERROR)
        self._span.end()


def _propagator() -> "TraceContextTextMapPropagator":
    from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

    return TraceContextTextMapPropagator()
