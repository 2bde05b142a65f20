"""How many requests a second each router can serve within an SLO: `python -m gateway.benchmarks.routing`."""
