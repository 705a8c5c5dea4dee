"""Figures from a server's /metrics page."""

from prometheus_client.parser import text_string_to_metric_families
from prometheus_client.samples import Sample

GENERATED_TOKENS = "vllm:generation_tokens_total"  # a counter, of either backend


def metric_samples(page: str, *names: str) -> list[Sample]:
    """Return the samples of these metrics: one for each engine or rank. Nothing, if the page is broken."""
    wanted = [line for line in page.splitlines() if line.startswith(names)]  # parsing all of it is slow
    try:
        families = list(text_string_to_metric_families("\n".join(wanted)))
    except ValueError:
        return []
    return [sample for family in families for sample in family.samples if sample.name in names]
