"""One process per rank: schedule, run, hand on."""
