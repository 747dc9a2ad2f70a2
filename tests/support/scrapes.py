"""Reading Prometheus's text format."""

from prometheus_client.parser import text_string_to_metric_families


def total(text, name, **labels):
    """The sum of the samples of that name which have those labels."""
    samples = (s for family in text_string_to_metric_families(text) for s in family.samples)
    return sum(s.value for s in samples if s.name == name and labels.items() <= s.labels.items())
