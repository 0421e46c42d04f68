"""What /metrics shows."""

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector

from pipeline.serve.service import Service

_SECONDS = (0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 120, 300)


class Metrics:
    def __init__(self, service: Service) -> None:
        registry = self.registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        self.requests = Counter("pipeline_requests", "Responses begun", ["path", "status"], registry=registry)
        self.abandoned = Counter("pipeline_abandoned_requests", "Clients that left early", registry=registry)
        self.prompt_tokens = Counter("pipeline_prompt_tokens", "Prompt tokens admitted", registry=registry)
        self.output_tokens = Counter("pipeline_output_tokens", "New tokens answered with", registry=registry)
        self.first_token = Histogram(
            "pipeline_time_to_first_token_seconds", "Of streamed requests", buckets=_SECONDS, registry=registry
        )
        self.duration = Histogram(
            "pipeline_request_duration_seconds", "Of finished requests", buckets=_SECONDS, registry=registry
        )
        batch = service.clients.engine.limits.max_batch_size
        running = Gauge("pipeline_running_sequences", "In the batch", registry=registry)
        running.set_function(lambda: min(service.admitted, batch))
        waiting = Gauge("pipeline_waiting_sequences", "Waiting for a place in the batch", registry=registry)
        waiting.set_function(lambda: max(service.admitted - batch, 0))
