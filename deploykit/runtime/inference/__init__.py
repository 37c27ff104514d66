"""From inputs to answers: a front end, an engine and a task for each variant, run as a cascade."""
