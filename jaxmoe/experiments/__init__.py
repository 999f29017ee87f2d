"""Everything around the library that makes an experiment: config, data, runs, plans and reports."""
